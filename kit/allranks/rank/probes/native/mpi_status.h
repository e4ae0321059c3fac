/* Requests that are complete before a wait or test ends them: Get_status has said so, or we have withdrawn them. */
#pragma once
#include "mpi_requests.h"

/* From now on the program may use the buffer. It still holds the request, so the entry stays for its wait. */
static int settle(MPI_Request request, MPI_Status *status) {
  if (request == MPI_REQUEST_NULL) return MPI_SUCCESS;
  check_buffers((uintptr_t)request);
  return close_request(take_records((uintptr_t)request), status, MPI_SUCCESS);
}

int MPI_Request_get_status(MPI_Request request, int *done, MPI_Status *status) {
  MPI_Status own = {0};
  if (status == MPI_STATUS_IGNORE) status = &own;
  int code = PMPI_Request_get_status(request, done, status);
  return code || !*done ? code : settle(request, status);
}

/* MPI 4.1 declared these functions' requests without `const`, and later editions with it. */
#define REQUESTS_OF(NAME, ...)                                                                                     \
  __typeof__(__builtin_choose_expr(                                                                                \
      __builtin_types_compatible_p(__typeof__(PMPI_##NAME), int(int, MPI_Request *, __VA_ARGS__)), (MPI_Request *)0, \
      (const MPI_Request *)0))

/* After ASK, FINISHED and INDICES say which requests are complete, as in `close_batch`. */
#define ASKING(IGNORED, ASK, FINISHED, INDICES)                                       \
  Batch batch = open_batch(n, (MPI_Request *)requests, statuses, statuses == IGNORED); \
  int code = ASK;                                                                     \
  if (!code) code = settle_batch(batch, FINISHED, INDICES);                           \
  free(batch.before), free(batch.own);                                                \
  return code;

static inline int settle_batch(Batch batch, int finished, const int *indices) {
  int code = MPI_SUCCESS;
  for (int n = 0; n < finished; n++) {
    int i = indices ? indices[n] : n;
    if (i >= 0 && i < batch.count && settle(batch.before[i], &batch.statuses[n])) code = withdrawal;
  }
  return code;
}

#if HAS_Request_get_status_all
int MPI_Request_get_status_all(int n, REQUESTS_OF(Request_get_status_all, int *, MPI_Status *) requests, int *done,
                               MPI_Status *statuses) {
  ASKING(MPI_STATUSES_IGNORE, PMPI_Request_get_status_all(n, requests, done, batch.statuses), *done ? n : 0, NULL)
}
int MPI_Request_get_status_any(int n, REQUESTS_OF(Request_get_status_any, int *, int *, MPI_Status *) requests,
                               int *index, int *done, MPI_Status *statuses) {
  ASKING(MPI_STATUS_IGNORE, PMPI_Request_get_status_any(n, requests, index, done, batch.statuses), !!*done, index)
}
int MPI_Request_get_status_some(int n, REQUESTS_OF(Request_get_status_some, int *, int *, MPI_Status *) requests,
                                int *count, int *indices, MPI_Status *statuses) {
  ASKING(MPI_STATUSES_IGNORE, PMPI_Request_get_status_some(n, requests, count, indices, batch.statuses), *count, indices)
}
#endif

/* No message can reach these receives once their communicator's traffic has moved. A wait for one then fails. */
static void withdraw_receives(uint64_t group) {
  size_t bucket = 0;
  for (uintptr_t key; take_receive(group, &bucket, &key);) {
    MPI_Request request = (MPI_Request)key;
    MPI_Status status = {0};
    int done = 0, is_cancelled = 0;
    PMPI_Cancel(&request);
    PMPI_Request_get_status(request, &done, &status);
    if (done) PMPI_Test_cancelled(&status, &is_cancelled);
    if (!is_cancelled) continue; /* it has its message */
    Record *record = record_of(look_up(key, KEEP).serial);
    if (record && record->state == PENDING) settle(request, &status); /* a refusal stays, as evidence */
    set_withdrawn(key, 1);
  }
}

/* A program that cancels such a receive itself expects no message. */
int MPI_Cancel(MPI_Request *request) {
  return set_withdrawn((uintptr_t)*request, 0) ? MPI_SUCCESS : PMPI_Cancel(request);
}
