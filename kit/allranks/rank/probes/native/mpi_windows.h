/* One-sided communication. Only the calls that synchronise are recorded. */
#pragma once
#include "mpi_objects.h"

#define ALLOCATES(NAME, S, D)                                                                       \
  OPENS(NAME, S, (MPI_Aint size, D unit, MPI_Info info, MPI_Comm comm, void *base, MPI_Win *made),  \
        size, unit, info, live(comm), base, made)
#define WINDOWS(S, D)                                                                                    \
  ALLOCATES(Win_allocate, S, D)                                                                          \
  ALLOCATES(Win_allocate_shared, S, D)                                                                   \
  OPENS(Win_create, S, (void *base, MPI_Aint size, D unit, MPI_Info info, MPI_Comm comm, MPI_Win *made), \
        base, size, unit, info, live(comm), made)

WINDOWS(, int)
#if HAS_Win_create_c
WINDOWS(_c, MPI_Aint)
#endif
OPENS(Win_create_dynamic, , (MPI_Info info, MPI_Comm comm, MPI_Win *made), info, live(comm), made)
USES(Win_fence, , "fence", (int assertion, MPI_Win object), assertion, object)
CLOSES(Win_free, MPI_Win)

WAITS_ON(Win_set_info, , (MPI_Win object, MPI_Info info), object, info)
WAITS_ON(Win_lock, , (int type, int rank, int assertion, MPI_Win object), type, rank, assertion, object)
WAITS_ON(Win_unlock, , (int rank, MPI_Win object), rank, object)
WAITS_ON(Win_lock_all, , (int assertion, MPI_Win object), assertion, object)
WAITS_ON(Win_unlock_all, , (MPI_Win object), object)
WAITS_ON(Win_flush, , (int rank, MPI_Win object), rank, object)
WAITS_ON(Win_flush_local, , (int rank, MPI_Win object), rank, object)
WAITS_ON(Win_flush_all, , (MPI_Win object), object)
WAITS_ON(Win_flush_local_all, , (MPI_Win object), object)
WAITS_ON(Win_start, , (MPI_Group group, int assertion, MPI_Win object), group, assertion, object)
WAITS_ON(Win_complete, , (MPI_Win object), object)

/* The only one of them that has a form which can be polled, and so be cancelled. */
int MPI_Win_wait(MPI_Win object) {
  uint64_t serial = untraced_on_object(look_up((uintptr_t)object, KEEP), "Win_wait");
  int code, done;
  if (!cancellable) code = PMPI_Win_wait(object);
  else POLL(code, done, PMPI_Win_test(object, &done));
  conclude(serial, code);
  return code;
}
