/* Point-to-point messages. Sends are never held. */
#pragma once
#include <limits.h>

#include "mpi_requests.h"

/* The record of a send or receive that begins now, or 0 if it needs none. */
static uint64_t post(Comm *comm, int kind, const char *name, int64_t count, MPI_Datatype type, int peer, int tag) {
  if (!comm || !ring || context.depth != OUTER || peer == MPI_PROC_NULL || context.looking) return 0;
  Record record = describe(comm, kind, name, count, type, "");
  record.peer = peer == MPI_ANY_SOURCE ? ANY : world_rank(comm, peer);
  record.tag = tag == MPI_ANY_TAG ? ANY : tag;
  if (kind == SEND && record.peer >= 0) record.seq = ++comm->sent[peer];
  return ring_append(ring, record);
}

/* The same for a call that blocks, which gets a record even on an untraced communicator. */
static uint64_t post_on(MPI_Comm handle, int kind, const char *name, int64_t count, MPI_Datatype type, int peer, int tag) {
  Comm *comm = traced(handle);
  return comm ? post(comm, kind, name, count, type, peer, tag) : untraced_on(handle, name);
}

/* Begin to watch the memory of a request that has a record, once it is under way: the peer need not wait for that.
 * A buffered send is copied at once. */
static void watch_message(Handle *handle, Comm *comm, int kind, const char *name, const void *data, int64_t count,
                          MPI_Datatype type) {
  if (!handle->serial || !comm) return;
  if (kind == RECEIVE) handle->target = watch_target(name, data, count, type), handle->awaits = comm->id;
  else if (!strcasestr(name, "bsend")) handle->buffer = watch_buffer(data, count, type);
}

/* A message to MPI_PROC_NULL has no record, but a wait for it must not count as untraced. */
static int track_message(Handle handle, int peer, int code, MPI_Request *request) {
  if (!handle.serial && peer != MPI_PROC_NULL) return code;
  if (!code) check_reuse(handle.buffer, handle.serial, *request);
  return track_as(handle, code, request);
}

/* The rest of a blocking call that was begun as a non-blocking one. */
static int finish(uint64_t serial, int code, MPI_Request *request, MPI_Status *status, int kind, Target target) {
  MPI_Status own = {.MPI_SOURCE = -1};
  if (status == MPI_STATUS_IGNORE) status = &own;
  int begun = !code, done;
  if (begun && cancellable) {
    POLL(code, done, PMPI_Test(request, &done, status));
  } else if (begun) {
    code = PMPI_Wait(request, status);
  }
  if (begun && code == refusal && kind == RECEIVE) PMPI_Cancel(request), PMPI_Wait(request, status);
  if (serial && !code) check_arrival(target, status);
  complete(serial, begun ? status : &own, code);
  return code;
}

#define MESSAGE(N) N n, MPI_Datatype type, int peer, int tag, MPI_Comm comm

#define NONBLOCKING_MESSAGE(NAME, KIND, DATA, S, N)                                           \
  int MPI_##NAME##S(DATA data, MESSAGE(N), MPI_Request *request) {                            \
    Comm *known = traced(comm);                                                               \
    Handle handle = {.serial = post(known, KIND, #NAME, n, type, peer, tag)};                 \
    int code = UNLESS_CANCELLED(PMPI_##NAME##S(data, n, type, peer, tag, live(comm), request)); \
    if (!code) watch_message(&handle, known, KIND, #NAME, data, n, type);                     \
    return track_message(handle, peer, code, request);                                        \
  }

#define SENDING(NAME, I_NAME, S, N)                                                                \
  NONBLOCKING_MESSAGE(I_NAME, SEND, const void *, S, N)                                            \
  int MPI_##NAME##S(const void *data, MESSAGE(N)) {                                                \
    MPI_Request request;                                                                           \
    uint64_t serial = post_on(comm, SEND, #NAME, n, type, peer, tag);                              \
    int code = UNLESS_CANCELLED(PMPI_##I_NAME##S(data, n, type, peer, tag, live(comm), &request)); \
    return report(finish(serial, code, &request, MPI_STATUS_IGNORE, SEND, (Target){0}));           \
  }

#define RECEIVING(S, N)                                                                         \
  NONBLOCKING_MESSAGE(Irecv, RECEIVE, void *, S, N)                                             \
  int MPI_Recv##S(void *data, MESSAGE(N), MPI_Status *status) {                                 \
    MPI_Request request;                                                                        \
    uint64_t serial = post_on(comm, RECEIVE, "Recv", n, type, peer, tag);                       \
    Target into = watch_target("Recv", data, n, type);                                          \
    int code = UNLESS_CANCELLED(PMPI_Irecv##S(data, n, type, peer, tag, live(comm), &request)); \
    return report(finish(serial, code, &request, status, RECEIVE, into));                       \
  }

/* The body of a blocking exchange. It sends `m` of `from`, which START_SENDING may have packed. */
#define EXCHANGE(NAME, S, START_SENDING)                                                    \
  MPI_Request sending, receiving;                                                           \
  uint64_t receive = post_on(comm, RECEIVE, NAME, n, type, peer, tag);                      \
  uint64_t send = post_on(comm, SEND, NAME, m, from, target, label);                        \
  Target into = watch_target(NAME, out, n, type);                                           \
  int sent = UNLESS_CANCELLED(START_SENDING);                                               \
  int got = sent ? sent : PMPI_Irecv##S(out, n, type, peer, tag, live(comm), &receiving);   \
  got = finish(receive, got, &receiving, status, RECEIVE, into);                            \
  sent = finish(send, sent, &sending, MPI_STATUS_IGNORE, SEND, (Target){0});

#define SENDING_AND_RECEIVING(S, N)                                                                             \
  int MPI_Sendrecv##S(const void *in, N m, MPI_Datatype from, int target, int label, void *out, MESSAGE(N),     \
                      MPI_Status *status) {                                                                     \
    EXCHANGE("Sendrecv", S, PMPI_Isend##S(in, m, from, target, label, live(comm), &sending))                    \
    return report(got ? got : sent);                                                                            \
  }

#define REPLACING(S, N)                                                                                         \
  int MPI_Sendrecv_replace##S(void *out, N n, MPI_Datatype type, int target, int label, int peer, int tag,      \
                              MPI_Comm comm, MPI_Status *status) {                                              \
    N m = n, room, packed = 0;                                                                                  \
    MPI_Datatype from = type;                                                                                   \
    int code = PMPI_Pack_size##S(n, type, comm, &room);                                                         \
    if (code) return code;                                                                                      \
    void *copy = malloc(room + 1);                                                                              \
    if ((code = PMPI_Pack##S(out, n, type, copy, room, &packed, comm))) return free(copy), code;                \
    EXCHANGE("Sendrecv_replace", S, PMPI_Isend##S(copy, packed, MPI_PACKED, target, label, live(comm), &sending)) \
    if (sent != refusal) free(copy); /* a send that was given up may still read it */                           \
    return report(got ? got : sent);                                                                            \
  }

#define MESSAGES(S, N)                                      \
  SENDING(Send, Isend, S, N) SENDING(Ssend, Issend, S, N)   \
  SENDING(Bsend, Ibsend, S, N) SENDING(Rsend, Irsend, S, N) \
  RECEIVING(S, N) SENDING_AND_RECEIVING(S, N)               \
  UNTRACED_CALL(Buffer_detach, S, (void *buffer, N *size), buffer, size)

MESSAGES(, int)
REPLACING(, int)

/* Tell the diagnosis that this cell's messages on a communicator cannot be counted. */
static inline void blind(Comm *comm) {
  if (!comm || comm->blind == ring->cell) return;
  comm->blind = ring->cell;
  write_entry("{\"entry\":\"blind\",\"group\":%llu,\"cell\":%u}\n", (unsigned long long)comm->id, comm->blind);
}

/* For a large-count form whose library lacks the parts that we would make it of. Most counts fit the plain form. */
#define NARROWED(NAME, FITS, PARAMETERS, ...)                        \
  IF_HAS(NAME##_c)(int MPI_##NAME##_c PARAMETERS {                   \
    if (FITS) return MPI_##NAME(__VA_ARGS__);                        \
    blind(traced(comm));                                             \
    comm = live(comm);                                               \
    return RECORD_AS_UNTRACED(#NAME, PMPI_##NAME##_c(__VA_ARGS__));  \
  })
#define NARROWED_SEND(NAME) \
  NARROWED(NAME, n <= INT_MAX, (const void *data, MESSAGE(MPI_Count)), data, n, type, peer, tag, comm)

#if HAS_Isend_c
MESSAGES(_c, MPI_Count)
#else
NARROWED_SEND(Send) NARROWED_SEND(Ssend) NARROWED_SEND(Bsend) NARROWED_SEND(Rsend)
NARROWED(Recv, n <= INT_MAX, (void *data, MESSAGE(MPI_Count), MPI_Status *status), data, n, type, peer, tag, comm, status)
NARROWED(Sendrecv, m <= INT_MAX && n <= INT_MAX,
         (const void *in, MPI_Count m, MPI_Datatype from, int target, int label, void *out, MESSAGE(MPI_Count),
          MPI_Status *status), in, m, from, target, label, out, n, type, peer, tag, comm, status)
#endif

#if HAS_Isend_c && HAS_Pack_c
REPLACING(_c, MPI_Count)
#else
NARROWED(Sendrecv_replace, n <= INT_MAX,
         (void *data, MPI_Count n, MPI_Datatype type, int target, int label, int peer, int tag, MPI_Comm comm,
          MPI_Status *status), data, n, type, target, label, peer, tag, comm, status)
#endif

#if HAS_Isendrecv
/* The records of Isendrecv. Its status cannot be trusted to say what a wildcard matched. */
static Handle post_exchange(const char *name, int64_t m, MPI_Datatype from, int target, int label, MESSAGE(int64_t)) {
  Comm *known = traced(comm);
  Handle handle = {.exchange = {.used = 1, .source = peer, .tag = tag}};
  handle.serial = post(known, RECEIVE, name, n, type, peer, tag);
  handle.exchange.send = post(known, SEND, name, m, from, target, label);
  if (handle.serial && (peer == MPI_ANY_SOURCE || tag == MPI_ANY_TAG)) blind(known);
  return handle;
}

#define NONBLOCKING_EXCHANGE(NAME, S, M, FROM, PARAMETERS, ...)                                 \
  int MPI_##NAME##S(UNWRAP PARAMETERS, int peer, int tag, MPI_Comm comm, MPI_Request *request) { \
    Handle handle = post_exchange(#NAME, M, FROM, target, label, n, type, peer, tag, comm);     \
    int code = UNLESS_CANCELLED(PMPI_##NAME##S(__VA_ARGS__, peer, tag, live(comm), request));   \
    return traced(comm) ? track_as(handle, code, request) : code;                               \
  }

#define NONBLOCKING_EXCHANGES(S, N)                                                                             \
  NONBLOCKING_EXCHANGE(Isendrecv, S, m, from,                                                                   \
                       (const void *in, N m, MPI_Datatype from, int target, int label, void *out, N n,          \
                        MPI_Datatype type), in, m, from, target, label, out, n, type)                           \
  NONBLOCKING_EXCHANGE(Isendrecv_replace, S, n, type, (void *data, N n, MPI_Datatype type, int target, int label), \
                       data, n, type, target, label)

NONBLOCKING_EXCHANGES(, int)
NONBLOCKING_EXCHANGES(_c, MPI_Count)
#endif

UNTRACED_CALL(Buffer_flush, , (void))
UNTRACED_CALL(Comm_flush_buffer, , (MPI_Comm comm), comm)
UNTRACED_CALL(Comm_detach_buffer, , (MPI_Comm comm, void *buffer, int *size), comm, buffer, size)
UNTRACED_CALL(Comm_detach_buffer, _c, (MPI_Comm comm, void *buffer, MPI_Count *size), comm, buffer, size)

/* mpi4py's recv is a matched probe and, at once, the receive of that message. */
static const char *name_of_match(const char *own) { return context.is_pickled ? "recv" : own; }

/* A message that the program has matched itself stays pending until it is received, and its sender may wait for that. */
static void end_probe(uint64_t serial, MPI_Message *message, MPI_Status *status, int code) {
  Record *record = record_of(serial);
  int is_pending = record && record->kind == RECEIVE && message && !code && !context.is_pickled;
  if (is_pending) {
    note_status(serial, status, code);
    record->flags |= MATCHED;
    remember((uintptr_t)*message, (Handle){.serial = serial});
    ring_advance(ring, serial, PENDING);
  } else {
    complete(serial, status, code);
  }
}

static int probe(int peer, int tag, MPI_Comm comm, MPI_Message *message, MPI_Status *status) {
  MPI_Status own;
  if (status == MPI_STATUS_IGNORE) status = &own;
  uint64_t serial = post_on(comm, RECEIVE, message ? name_of_match("Mprobe") : "Probe", -1, NO_TYPE, peer, tag);
  if (serial && !message) ring_find(ring, serial)->flags |= PEEK;
  int code, found;
  MPI_Comm on = live(comm);
  if (!cancellable) code = message ? PMPI_Mprobe(peer, tag, on, message, status) : PMPI_Probe(peer, tag, on, status);
  else POLL(code, found, message ? PMPI_Improbe(peer, tag, on, &found, message, status) : PMPI_Iprobe(peer, tag, on, &found, status));
  end_probe(serial, message, status, code);
  return code;
}

int MPI_Probe(int peer, int tag, MPI_Comm comm, MPI_Status *status) { return probe(peer, tag, comm, NULL, status); }
int MPI_Mprobe(int peer, int tag, MPI_Comm comm, MPI_Message *message, MPI_Status *status) {
  return probe(peer, tag, comm, message, status);
}
int MPI_Iprobe(int peer, int tag, MPI_Comm comm, int *found, MPI_Status *status) {
  return PMPI_Iprobe(peer, tag, live(comm), found, status);
}
int MPI_Improbe(int peer, int tag, MPI_Comm comm, int *found, MPI_Message *message, MPI_Status *status) {
  MPI_Status own;
  if (status == MPI_STATUS_IGNORE) status = &own;
  int code = PMPI_Improbe(peer, tag, live(comm), found, message, status);
  if (code || !*found) return code;
  end_probe(post(traced(comm), RECEIVE, name_of_match("Improbe"), -1, NO_TYPE, peer, tag), message, status, code);
  return code;
}

/* Such a receive waits for no further call of the sender's, so the record of its probe ends when it begins. */
#define MATCHED_RECEIVE(NAME, S, N, RESULT)                                                                   \
  IF_HAS(NAME##S)(int MPI_##NAME##S(void *data, N n, MPI_Datatype type, MPI_Message *message, RESULT *result) { \
    conclude(look_up((uintptr_t)*message, REMOVE).serial, MPI_SUCCESS);                                       \
    return PMPI_##NAME##S(data, n, type, message, result);                                                    \
  })

MATCHED_RECEIVE(Mrecv, , int, MPI_Status) MATCHED_RECEIVE(Mrecv, _c, MPI_Count, MPI_Status)
MATCHED_RECEIVE(Imrecv, , int, MPI_Request) MATCHED_RECEIVE(Imrecv, _c, MPI_Count, MPI_Request)
