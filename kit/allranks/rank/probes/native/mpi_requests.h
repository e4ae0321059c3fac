/* Follow each request from the call that makes it to the wait or test that ends it. */
#pragma once
#include "mpi_handles.h"

/* A receive says whose message it got. Returns the code for its record. */
static int note_status(uint64_t serial, MPI_Status *status, int code) {
  Record *record = record_of(serial);
  if (!record) return code;
  Comm *comm = record->kind == RECEIVE && code != refusal ? comm_by_id(record->group) : NULL;
  int withdrawn = 0;
  if (!code && (record->kind == SEND || record->kind == RECEIVE)) PMPI_Test_cancelled(status, &withdrawn);
  if (withdrawn && record->kind == SEND) code = MPI_ERR_OTHER;
  if (withdrawn) record->flags |= PEEK;
  else if (comm && world_rank(comm, status->MPI_SOURCE) >= 0) {
    record->peer = comm->world[status->MPI_SOURCE];
    record->tag = status->MPI_TAG;
    if (!(record->flags & PEEK)) record->seq = ++comm->received[status->MPI_SOURCE];
  }
  return code;
}

static void complete(uint64_t serial, MPI_Status *status, int code) { conclude(serial, note_status(serial, status, code)); }

/* After the call that began a request, with that call's result. */
static int track_as(Handle handle, int code, MPI_Request *request) {
  if (code) {
    conclude(handle.serial, code), conclude(handle.exchange.send, code);
    return code;
  }
  remember((uintptr_t)*request, handle);
  if (handle.serial) ring_advance(ring, handle.serial, PENDING);
  if (handle.exchange.send) ring_advance(ring, handle.exchange.send, PENDING);
  return code;
}

static int track(uint64_t serial, int code, MPI_Request *request) {
  return serial ? track_as((Handle){.serial = serial}, code, request) : code;
}

/* A wait has moved its requests' records on from PENDING. */
static void note_no_wait(uint64_t serial) {
  Record *record = record_of(serial);
  if (record && record->state == PENDING) record->flags |= TESTED;
}

/* This and the next return our own error for the request, if there is one. */
static int close_request(Handle handle, MPI_Status *status, int code) {
  note_no_wait(handle.serial);
  if (!code) check_arrival(handle.target, status);
  /* MPICH leaves the status of Isendrecv empty. */
  MPI_Status given = {.MPI_SOURCE = handle.exchange.source, .MPI_TAG = handle.exchange.tag};
  complete(handle.serial, handle.exchange.used ? &given : status, code);
  conclude(handle.exchange.send, code);
  return handle.is_withdrawn ? withdrawal : MPI_SUCCESS;
}

static int end_request(MPI_Request request, MPI_Status *status, int code) {
  check_buffers((uintptr_t)request);
  Handle handle = look_up((uintptr_t)request, REMOVE);
  int error = close_request(handle, status, code);
  forget_records(&handle), handle.is_withdrawn = 0;
  if (handle.persistent) remember((uintptr_t)request, handle);
  return error;
}

/* Show a wait in a request's own record. Returns 0 where that record cannot show it. */
static int mark_record(uint64_t serial, int state, int flags, int64_t now) {
  Record *record = record_of(serial);
  if (!record) return !serial;
  if (record->kind == RECEIVE) record->cell = ring->cell;
  if (record->cell != ring->cell) return 0;
  /* A collective's thread says which sequence it belongs to, so it must not change. */
  if (record->kind == COLLECTIVE && (record->flags ^ context.flags) & BACKGROUND) return 0;
  record->flags = (record->flags & ~(EITHER | BACKGROUND)) | flags | (context.flags & BACKGROUND);
  record->thread = this_thread();
  advance_record(record, state, now);
  return 1;
}

/* The requests of one wait or test. */
typedef struct {
  int count;
  MPI_Request *requests, *before; /* MPI clears the finished ones */
  MPI_Status *statuses, *own;
} Batch;

/* Returns whether the requests' records show the whole wait. */
static int mark(Batch batch, int state, int flags) {
  int shown = 1;
  int64_t now = state == PENDING ? 0 : now_ns();
  pthread_mutex_lock(&lock);
  for (int i = 0; i < batch.count; i++) {
    if (batch.requests[i] == MPI_REQUEST_NULL) continue;
    Handle *entry = *link_to((uintptr_t)batch.requests[i]);
    if (!entry) shown = 0;
    else if (entry->trace == trace)
      shown &= mark_record(entry->serial, state, flags, now) & mark_record(entry->exchange.send, state, flags, now);
  }
  pthread_mutex_unlock(&lock);
  return shown;
}

static Batch open_batch(int count, MPI_Request *requests, MPI_Status *statuses, int ignored) {
  Batch batch = {count, requests, malloc((count + 1) * sizeof *requests), statuses, NULL};
  memcpy(batch.before, requests, count * sizeof *requests);
  if (ignored) batch.statuses = batch.own = calloc(count + 1, sizeof *statuses);
  return batch;
}

/* The nth status belongs to the request `indices[n]`, or without indices to the nth. Returns the call's code. */
static int close_batch(Batch batch, int done, int finished, int *indices, int code) {
  int error = MPI_SUCCESS;
  for (int n = 0; n < finished && n < batch.count && code != refusal; n++) {
    int i = indices ? indices[n] : n;
    if (i < 0 || i >= batch.count || batch.before[i] == MPI_REQUEST_NULL) continue;
    int outcome = code == MPI_ERR_IN_STATUS ? batch.statuses[n].MPI_ERROR : code;
    /* A persistent request keeps its handle when it finishes. */
    int has_ended = batch.before[i] != batch.requests[i] || (done && outcome != MPI_ERR_PENDING);
    if (has_ended && end_request(batch.before[i], &batch.statuses[n], outcome)) error = withdrawal;
  }
  free(batch.before), free(batch.own);
  return code ? code : error;
}

/* TEST sets `done`; FINISHED and INDICES then say which requests ended. */
#define WAITING(NAME, FLAGS, IGNORED, WAIT, TEST, FINISHED, INDICES)         \
  Batch batch = open_batch(n, requests, statuses, statuses == IGNORED);      \
  uint64_t serial = mark(batch, ENTERED, FLAGS) ? 0 : untraced(NAME, FLAGS); \
  int code, done = 1;                                                        \
  if (!cancellable) code = WAIT;                                             \
  else POLL(code, done, TEST);                                               \
  code = close_batch(batch, done, FINISHED, INDICES, code);                  \
  if (code == refusal && !context.looking) mark(batch, REFUSED, FLAGS);      \
  else mark(batch, PENDING, 0);                                              \
  conclude(serial, code);                                                    \
  return code;
#define TESTING(IGNORED, TEST, DONE, FINISHED, INDICES)                 \
  Batch batch = open_batch(n, requests, statuses, statuses == IGNORED); \
  int code = TEST;                                                      \
  return close_batch(batch, DONE, FINISHED, INDICES, code);

static int is_persistent_collective(MPI_Request request) { return look_up((uintptr_t)request, KEEP).sequence != NULL; }

/* MPICH's Testall fails on a persistent collective, though its Waitall does not. So test those apart, and hide them. */
static int test_all(Batch batch, int *done) {
  int code = MPI_SUCCESS, hidden = 0;
  *done = 1;
  for (int i = 0; i < batch.count && !code && *done; i++) {
    if (!is_persistent_collective(batch.before[i])) continue;
    code = PMPI_Test(&batch.requests[i], done, MPI_STATUS_IGNORE);
    batch.requests[i] = MPI_REQUEST_NULL, hidden = 1;
  }
  if (!code && *done) code = PMPI_Testall(batch.count, batch.requests, done, batch.statuses);
  for (int i = 0; hidden && i < batch.count; i++)
    if (is_persistent_collective(batch.before[i])) batch.requests[i] = batch.before[i];
  return code;
}

/* One test looks at all requests, but takes in only a few messages. So between tests, follow many requests one by one
 * for as long as they get on. One that does not is given longer than a test takes, which its peer may be in. */
static int await_all(Batch batch, int *done) {
  enum { FEW = 16 };
  int code = test_all(batch, done);
  if (code || *done || batch.count <= FEW) return code;
  for (int64_t i = 0, turns = 0; i < batch.count && turns < 4LL * batch.count; turns++) {
    int is_complete = 0;
    if (PMPI_Request_get_status(batch.requests[i], &is_complete, MPI_STATUS_IGNORE)) break; /* the next test says why */
    if (is_complete) i++, turns = 0;
  }
  return MPI_SUCCESS;
}

static int test_some(int n, MPI_Request *requests, int *count, int *indices, MPI_Status *statuses, int *done) {
  int code = PMPI_Testsome(n, requests, count, indices, statuses);
  *done = *count != 0;
  return code;
}

int MPI_Wait(MPI_Request *requests, MPI_Status *statuses) {
  int n = 1;
  WAITING("Wait", 0, MPI_STATUS_IGNORE, PMPI_Wait(requests, batch.statuses),
          PMPI_Test(requests, &done, batch.statuses), 1, NULL)
}
int MPI_Waitall(int n, MPI_Request requests[], MPI_Status *statuses) {
  WAITING("Waitall", 0, MPI_STATUSES_IGNORE, PMPI_Waitall(n, requests, batch.statuses),
          await_all(batch, &done), n, NULL)
}
int MPI_Waitany(int n, MPI_Request requests[], int *index, MPI_Status *statuses) {
  WAITING("Waitany", EITHER, MPI_STATUS_IGNORE, PMPI_Waitany(n, requests, index, batch.statuses),
          PMPI_Testany(n, requests, index, &done, batch.statuses), 1, index)
}
int MPI_Waitsome(int n, MPI_Request requests[], int *count, int indices[], MPI_Status statuses[]) {
  WAITING("Waitsome", EITHER, MPI_STATUSES_IGNORE, PMPI_Waitsome(n, requests, count, indices, batch.statuses),
          test_some(n, requests, count, indices, batch.statuses, &done), *count, indices)
}
int MPI_Test(MPI_Request *requests, int *done, MPI_Status *statuses) {
  int n = 1;
  TESTING(MPI_STATUS_IGNORE, PMPI_Test(requests, done, batch.statuses), *done, 1, NULL)
}
int MPI_Testall(int n, MPI_Request requests[], int *done, MPI_Status statuses[]) {
  TESTING(MPI_STATUSES_IGNORE, PMPI_Testall(n, requests, done, batch.statuses), *done, n, NULL)
}
int MPI_Testany(int n, MPI_Request requests[], int *index, int *done, MPI_Status *statuses) {
  TESTING(MPI_STATUS_IGNORE, PMPI_Testany(n, requests, index, done, batch.statuses), *done, 1, index)
}
int MPI_Testsome(int n, MPI_Request requests[], int *count, int indices[], MPI_Status statuses[]) {
  TESTING(MPI_STATUSES_IGNORE, PMPI_Testsome(n, requests, count, indices, batch.statuses), 1, *count, indices)
}
