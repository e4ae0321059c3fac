/* Intercepts MPI through its profiling interface: MPI_X is ours, and PMPI_X is the library's.
 * It must be loaded before mpi4py, whose calls, and mpi4jax's, then come here. */
#define _GNU_SOURCE
#include "mpi_collectives.h"
#include "mpi_constructors.h"
#include "mpi_files.h"
#include "mpi_messages.h"
#include "mpi_persistent.h"
#include "mpi_renewal.h"
#include "mpi_windows.h"
#ifdef WITH_XLA
#include "mpi_programs.h"
#endif

/* Called from probes/mpi */

void allranks_configure(int can_cancel) { cancellable = can_cancel; }

void allranks_trace_into(Ring *target, int tables_fd) {
  ring = target, tables = tables_fd, trace++;
  memset(written, 0, sizeof written);
}

int allranks_refusal(void) { return refusal; } /* 0 until MPI has been initialised through us */
void allranks_check_buffers(int wanted, int64_t budget) { checks_buffers = wanted, buffer_budget = budget; }
void allranks_at(uint64_t site, int flags, int has_users_buffer) {
  context.site = site, context.flags = flags, context.has_users_buffer = has_users_buffer;
}
void allranks_look(Permit *permit) { context.looking = permit; }
void allranks_unseen(int unseen) { context.depth = unseen ? UNSEEN : OUTER; }

/* A pickle method is one record, whatever calls mpi4py makes for it. */
int allranks_begin(intptr_t handle, const char *name, const char *reduction, int root, int style) {
  MPI_Comm comm = (MPI_Comm)handle;
  int code = enter_on(comm, traced(comm), (Collective){name, style, -1, NO_TYPE, reduction, root}, &context.outer);
  context.depth = INNER;
  return code;
}

void allranks_end(int code) {
  context.depth = OUTER;
  conclude(context.outer, code);
}

/* Initialisation */

static int started(int code) {
  if (code) return code;
  int class;
  PMPI_Add_error_class(&class);
  PMPI_Add_error_code(class, &refusal);
  PMPI_Add_error_string(refusal, "allranks stopped this call");
  PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, MPI_COMM_NULL_DELETE_FN, &comm_key, NULL);
  if (cancellable) PMPI_Comm_dup(MPI_COMM_WORLD, &pristine), prepare_votes();
  adopt(MPI_COMM_WORLD, 1, "world");
  return code;
}

int MPI_Init(int *argc, char ***argv) { return started(PMPI_Init(argc, argv)); }
int MPI_Init_thread(int *argc, char ***argv, int wanted, int *given) {
  return started(PMPI_Init_thread(argc, argv, wanted, given));
}
