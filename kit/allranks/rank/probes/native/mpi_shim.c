/* Intercepts MPI through its profiling interface: MPI_X is ours, and PMPI_X is the library's.
 * The calls of whatever is loaded after it come here. mpi_rebind.h sees to the rest. */
#define _GNU_SOURCE
#include "mpi_builtins.h"
#include "mpi_collectives.h"
#include "mpi_constructors.h"
#include "mpi_files.h"
#include "mpi_messages.h"
#include "mpi_persistent.h"
#include "mpi_rebind.h"
#include "mpi_renewal.h"
#include "mpi_start.h"
#include "mpi_status.h"
#include "mpi_windows.h"
#ifdef WITH_XLA
#include "mpi_programs.h"
#endif

/* Called from probes/mpi */

void allranks_configure(int can_cancel) { cancellable = can_cancel; }

void allranks_trace_into(Ring *target, int tables_fd) {
  if (ring == target) return;
  ring = target, tables = tables_fd, trace++;
  memset(written, 0, sizeof written);
}

int allranks_refusal(void) { return refusal; } /* 0 until MPI has been initialised through us */
void allranks_check_buffers(int wanted, int64_t budget) { checks_buffers = wanted, buffer_budget = budget; }
void allranks_disguise(intptr_t declared, intptr_t held) {
  context.disguise = (Disguise){1, (MPI_Datatype)declared, (MPI_Datatype)held};
}
void allranks_look(Permit *permit) { context.looking = permit; }
void allranks_unseen(int unseen) { context.depth = unseen ? UNSEEN : OUTER; }

/* Call this from the cell's thread, as the cell begins. */
void allranks_watch_refusals(void *(*ask)(void)) { first_refusal.ask = ask, first_refusal.thread = pthread_self(); }

int allranks_has_refused(void) { return first_refusal.answer != NULL; }

/* Gives up the reference to what `ask` answered. */
void *allranks_take_refusal(void) {
  void *answer = first_refusal.answer;
  first_refusal.answer = NULL;
  return answer;
}
