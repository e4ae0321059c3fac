/* The start and end of MPI, by whoever comes first: mpi4py, the program or one of its libraries. */
#pragma once
#include "mpi_guard.h"

/* Called before MPI starts, with a size of 0, and after. */
typedef void StartObserver(int rank, int size);
static StartObserver *start_observer;

void allranks_observe_start(StartObserver *function) { start_observer = function; }

static int new_error(const char *text) {
  int class, code;
  PMPI_Add_error_class(&class);
  PMPI_Add_error_code(class, &code);
  PMPI_Add_error_string(code, text);
  return code;
}

static int started(int code) {
  if (code) return code;
  refusal = new_error("allranks stopped this call");
  PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, MPI_COMM_NULL_DELETE_FN, &comm_key, NULL);
  if (cancellable) {
    withdrawal = new_error("allranks cancelled this receive, since a failed cell left stale traffic on its communicator. "
                           "Post it again.");
    PMPI_Comm_dup(MPI_COMM_WORLD, &pristine), PMPI_Comm_set_errhandler(pristine, MPI_ERRORS_RETURN);
    prepare_votes();
  }
  adopt(MPI_COMM_WORLD, 1, "world");
  if (start_observer) start_observer(comms->rank, comms->size);
  return code;
}

/* A library's constructor starts MPI before the shim can be there, and ctypes calls MPI's own function. */
static int catch_up(void) {
  int has_begun = 0, has_ended = 0;
  if (start_observer) PMPI_Initialized(&has_begun), PMPI_Finalized(&has_ended);
  if (!has_begun || has_ended) return 0;
  start_observer(0, 0);
  started(MPI_SUCCESS);
  return 1;
}

/* A notebook's rank has started MPI long before the program that it runs asks for that. */
static int has_started_early(void) { return cancellable && refusal; }

int MPI_Init(int *argc, char ***argv) {
  if (has_started_early()) return MPI_SUCCESS;
  if (start_observer) start_observer(0, 0);
  return started(PMPI_Init(argc, argv));
}

int MPI_Init_thread(int *argc, char ***argv, int wanted, int *given) {
  if (has_started_early()) return PMPI_Query_thread(given);
  if (start_observer) start_observer(0, 0);
  return started(PMPI_Init_thread(argc, argv, wanted, given));
}

/* Called before MPI ends, with 1, and after, with 0. Python may be gone once nothing is traced. */
static void (*end_observer)(int is_inside);

void allranks_observe_end(void (*function)(int)) { end_observer = function; }

int MPI_Finalize(void) {
  if (!ring || !end_observer) return PMPI_Finalize();
  end_observer(1);
  int code = PMPI_Finalize();
  end_observer(0);
  return code;
}
