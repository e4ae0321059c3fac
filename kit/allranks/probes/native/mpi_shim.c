/* Intercepts MPI through its profiling interface: MPI_X is ours, and PMPI_X is the library's.
 * It must be loaded before mpi4py, whose calls, and mpi4jax's, then come here. */
#define _GNU_SOURCE
#include "mpi_calls.h"
#ifdef WITH_XLA
#include "mpi_programs.h"
#endif

/* Called from probes/mpi/probe.py */

void allranks_configure(int can_cancel) { cancellable = can_cancel; }
/* An engine may be attached to again, and the new trace knows nothing of the last. */
void allranks_trace_into(Ring *target, int tables_fd) {
  ring = target, tables = tables_fd;
  memset(written, 0, sizeof written);
  pthread_mutex_lock(&lock);
  for (Comm *comm = comms; comm; comm = comm->next)
    comm->described = comm->blind = comm->cell = comm->background_seq = 0;
  pthread_mutex_unlock(&lock);
}

int allranks_refusal(void) { return refusal; } /* 0 until MPI has been initialised through us */
void allranks_at(uint64_t site, int flags) { context.site = site, context.flags = flags; }
void allranks_unseen(int unseen) { context.depth = unseen ? UNSEEN : OUTER; }

/* A pickle method is one record, whatever calls mpi4py makes for it. */
int allranks_begin(intptr_t handle, const char *name, const char *reduction, int root, int style) {
  int code = enter(traced((MPI_Comm)handle), &context.outer, name, -1, MPI_DATATYPE_NULL, reduction, root, style);
  context.depth = INNER;
  return code;
}

void allranks_end(int code) {
  context.depth = OUTER;
  conclude(context.outer, code);
}

/* Start and communicators */

static int started(int code) {
  if (code) return code;
  int class;
  PMPI_Add_error_class(&class);
  PMPI_Add_error_code(class, &refusal);
  PMPI_Add_error_string(refusal, "allranks stopped this call");
  PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, MPI_COMM_NULL_DELETE_FN, &comm_key, NULL);
  if (cancellable) PMPI_Comm_dup(MPI_COMM_WORLD, &pristine);
  adopt(MPI_COMM_WORLD, 1, "world");
  return code;
}

int MPI_Init(int *argc, char ***argv) { return started(PMPI_Init(argc, argv)); }
int MPI_Init_thread(int *argc, char ***argv, int wanted, int *given) {
  return started(PMPI_Init_thread(argc, argv, wanted, given));
}

#define CREATES(NAME, RECORDED, PARAMETERS, ...)                                                  \
  int MPI_##NAME PARAMETERS {                                                                     \
    uint64_t serial;                                                                              \
    int code = enter(traced(comm), &serial, RECORDED, -1, MPI_DATATYPE_NULL, "", NOBODY, AWAITS_ALL); \
    if (!code && !(code = PMPI_##NAME(comm, __VA_ARGS__))) adopt_child(comm, *made);              \
    return leave(serial, code);                                                                   \
  }

CREATES(Comm_dup, "Dup", (MPI_Comm comm, MPI_Comm *made), made)
CREATES(Comm_dup_with_info, "Dup", (MPI_Comm comm, MPI_Info info, MPI_Comm *made), info, made)
CREATES(Comm_split, "Split", (MPI_Comm comm, int color, int key, MPI_Comm *made), color, key, made)
CREATES(Comm_split_type, "Split_type", (MPI_Comm comm, int type, int key, MPI_Info info, MPI_Comm *made), type, key, info, made)
CREATES(Comm_create, "Create", (MPI_Comm comm, MPI_Group group, MPI_Comm *made), group, made)
CREATES(Cart_create, "Create_cart", (MPI_Comm comm, int n, const int dims[], const int periods[], int reorder, MPI_Comm *made),
        n, dims, periods, reorder, made)
CREATES(Cart_sub, "Sub", (MPI_Comm comm, const int kept[], MPI_Comm *made), kept, made)

int MPI_Comm_create_group(MPI_Comm comm, MPI_Group group, int tag, MPI_Comm *made) {
  int code = PMPI_Comm_create_group(comm, group, tag, made);
  if (!code && *made != MPI_COMM_NULL && comm_of(comm)) adopt(*made, mix(comm_of(comm)->id, ~tag), "a group's comm");
  return code;
}

int MPI_Comm_free(MPI_Comm *handle) {
  Comm *comm = *handle == MPI_COMM_WORLD ? NULL : comm_of(*handle);
  if (comm) forget(comm);
  return renewing ? MPI_SUCCESS : PMPI_Comm_free(handle);
}

int MPI_Comm_set_attr(MPI_Comm handle, int key, void *value) {
  Comm *comm = context.depth == INNER ? comm_of(handle) : NULL;
  if (comm) comm->has_context = 1, context_key = key;
  return PMPI_Comm_set_attr(handle, key, value);
}

/* Collectives, each with its non-blocking twin. COUNT and TYPE are what all members must agree on. */

#define BOTH(NAME, I_NAME, SUFFIX, STYLE, COUNT, TYPE, OP, ROOT, PARAMETERS, ...)                      \
  int MPI_##NAME##SUFFIX(UNWRAP PARAMETERS MPI_Comm handle) {                                          \
    Comm *comm = traced(handle);                                                                       \
    uint64_t serial;                                                                                   \
    int code = enter(comm, &serial, #NAME, COUNT, TYPE, reduction_name(OP), ROOT, STYLE);              \
    return leave(serial, code ? code : PMPI_##NAME##SUFFIX(__VA_ARGS__ comm ? comm->live : live(handle))); \
  }                                                                                                    \
  int MPI_##I_NAME##SUFFIX(UNWRAP PARAMETERS MPI_Comm handle, MPI_Request *request) {                  \
    Comm *comm = traced(handle);                                                                       \
    uint64_t serial;                                                                                   \
    int code = enter(comm, &serial, #I_NAME, COUNT, TYPE, reduction_name(OP), ROOT, NONBLOCKING);      \
    return track(serial, code ? code : PMPI_##I_NAME##SUFFIX(__VA_ARGS__ live(handle), request), request); \
  }
#define UNWRAP(...) __VA_ARGS__
#define AT_ROOT(A, B) (comm && comm->rank == root ? A : B)
#define NO_TYPE MPI_DATATYPE_NULL
#define NO_OP MPI_OP_NULL

#define REDUCING(NAME, I_NAME, S, N, STYLE)                                                                  \
  BOTH(NAME, I_NAME, S, STYLE, n, type, op, NOBODY, (const void *in, void *out, N n, MPI_Datatype type, MPI_Op op, ), \
       in, out, n, type, op, )
#define EXCHANGING(NAME, I_NAME, S, N)                                                                       \
  BOTH(NAME, I_NAME, S, AWAITS_ALL, m, to, NO_OP, NOBODY,                                                    \
       (const void *in, N n, MPI_Datatype from, void *out, N m, MPI_Datatype to, ), in, n, from, out, m, to, )
#define ROOTED(NAME, I_NAME, S, N, STYLE, COUNT, TYPE)                                                       \
  BOTH(NAME, I_NAME, S, STYLE, COUNT, TYPE, NO_OP, root,                                                     \
       (const void *in, N n, MPI_Datatype from, void *out, N m, MPI_Datatype to, int root, ), in, n, from, out, m, to, root, )

/* S is the suffix, N the type of counts and D that of displacements. */
#define COLLECTIVES(S, N, D)                                                                                 \
  REDUCING(Allreduce, Iallreduce, S, N, AWAITS_ALL)                                                          \
  REDUCING(Scan, Iscan, S, N, ANY_MAY_LEAVE)                                                                 \
  REDUCING(Exscan, Iexscan, S, N, ANY_MAY_LEAVE)                                                             \
  REDUCING(Reduce_scatter_block, Ireduce_scatter_block, S, N, AWAITS_ALL)                                    \
  EXCHANGING(Allgather, Iallgather, S, N)                                                                    \
  EXCHANGING(Alltoall, Ialltoall, S, N)                                                                      \
  ROOTED(Gather, Igather, S, N, OTHERS_MAY_LEAVE, AT_ROOT(m, n), AT_ROOT(to, from))                          \
  ROOTED(Scatter, Iscatter, S, N, ROOT_MAY_LEAVE, AT_ROOT(n, m), AT_ROOT(from, to))                          \
  BOTH(Bcast, Ibcast, S, ROOT_MAY_LEAVE, n, type, NO_OP, root, (void *data, N n, MPI_Datatype type, int root, ), \
       data, n, type, root, )                                                                                \
  BOTH(Reduce, Ireduce, S, OTHERS_MAY_LEAVE, n, type, op, root,                                              \
       (const void *in, void *out, N n, MPI_Datatype type, MPI_Op op, int root, ), in, out, n, type, op, root, ) \
  BOTH(Reduce_scatter, Ireduce_scatter, S, AWAITS_ALL, total(comm, ns, sizeof(N)), type, op, NOBODY,         \
       (const void *in, void *out, const N ns[], MPI_Datatype type, MPI_Op op, ), in, out, ns, type, op, )   \
  BOTH(Allgatherv, Iallgatherv, S, AWAITS_ALL, total(comm, ms, sizeof(N)), to, NO_OP, NOBODY,                \
       (const void *in, N n, MPI_Datatype from, void *out, const N ms[], const D at[], MPI_Datatype to, ),   \
       in, n, from, out, ms, at, to, )                                                                       \
  BOTH(Gatherv, Igatherv, S, OTHERS_MAY_LEAVE, -1, NO_TYPE, NO_OP, root,                                     \
       (const void *in, N n, MPI_Datatype from, void *out, const N ms[], const D at[], MPI_Datatype to, int root, ), \
       in, n, from, out, ms, at, to, root, )                                                                 \
  BOTH(Scatterv, Iscatterv, S, ROOT_MAY_LEAVE, -1, NO_TYPE, NO_OP, root,                                     \
       (const void *in, const N ns[], const D at[], MPI_Datatype from, void *out, N m, MPI_Datatype to, int root, ), \
       in, ns, at, from, out, m, to, root, )                                                                 \
  BOTH(Alltoallv, Ialltoallv, S, ANY_MAY_LEAVE, -1, NO_TYPE, NO_OP, NOBODY,                                  \
       (const void *in, const N ns[], const D at[], MPI_Datatype from, void *out, const N ms[], const D into[], \
        MPI_Datatype to, ), in, ns, at, from, out, ms, into, to, )

static int64_t total(Comm *comm, const void *counts, size_t width) {
  int64_t sum = 0;
  for (int i = 0; comm && i < comm->size; i++) sum += width == sizeof(int) ? ((int *)counts)[i] : ((int64_t *)counts)[i];
  return sum;
}

BOTH(Barrier, Ibarrier, , AWAITS_ALL, -1, NO_TYPE, NO_OP, NOBODY, (), )

/* Messages. Sends are never held. */

#define UNLESS_CANCELLED(CALL) (cancelled() ? refusal : CALL)
#define MESSAGE(N) N n, MPI_Datatype type, int peer, int tag, MPI_Comm comm

#define SENDING(NAME, I_NAME, S, N)                                                                           \
  int MPI_##NAME##S(const void *data, MESSAGE(N)) {                                                           \
    MPI_Request request;                                                                                      \
    uint64_t serial = post(comm, SEND, #NAME, n, type, peer, tag);                                            \
    int code = UNLESS_CANCELLED(PMPI_##I_NAME##S(data, n, type, peer, tag, live(comm), &request));            \
    return report(finish(serial, code, &request, MPI_STATUS_IGNORE, 0));                                      \
  }                                                                                                           \
  int MPI_##I_NAME##S(const void *data, MESSAGE(N), MPI_Request *request) {                                   \
    uint64_t serial = post(comm, SEND, #I_NAME, n, type, peer, tag);                                          \
    return track(serial, UNLESS_CANCELLED(PMPI_##I_NAME##S(data, n, type, peer, tag, live(comm), request)), request); \
  }                                                                                                           \
  int MPI_##NAME##_init##S(const void *data, MESSAGE(N), MPI_Request *request) {                              \
    return PMPI_##NAME##_init##S(data, n, type, peer, tag, persistent(comm), request);                        \
  }

#define MESSAGES(S, N)                                                                                        \
  SENDING(Send, Isend, S, N) SENDING(Ssend, Issend, S, N) SENDING(Bsend, Ibsend, S, N) SENDING(Rsend, Irsend, S, N) \
  int MPI_Recv##S(void *data, MESSAGE(N), MPI_Status *status) {                                               \
    MPI_Request request;                                                                                      \
    uint64_t serial = post(comm, RECEIVE, "Recv", n, type, peer, tag);                                        \
    int code = UNLESS_CANCELLED(PMPI_Irecv##S(data, n, type, peer, tag, live(comm), &request));               \
    return report(finish(serial, code, &request, status, 1));                                                 \
  }                                                                                                           \
  int MPI_Irecv##S(void *data, MESSAGE(N), MPI_Request *request) {                                            \
    uint64_t serial = post(comm, RECEIVE, "Irecv", n, type, peer, tag);                                       \
    return track(serial, UNLESS_CANCELLED(PMPI_Irecv##S(data, n, type, peer, tag, live(comm), request)), request); \
  }                                                                                                           \
  int MPI_Recv_init##S(void *data, MESSAGE(N), MPI_Request *request) {                                        \
    return PMPI_Recv_init##S(data, n, type, peer, tag, persistent(comm), request);                            \
  }                                                                                                           \
  int MPI_Sendrecv##S(const void *in, N m, MPI_Datatype from, int target, int label, void *out, MESSAGE(N),   \
                      MPI_Status *status) {                                                                   \
    MPI_Request sending, receiving;                                                                           \
    uint64_t receive = post(comm, RECEIVE, "Sendrecv", n, type, peer, tag);                                   \
    uint64_t send = post(comm, SEND, "Sendrecv", m, from, target, label);                                     \
    int sent = UNLESS_CANCELLED(PMPI_Isend##S(in, m, from, target, label, live(comm), &sending));             \
    int got = sent ? sent : PMPI_Irecv##S(out, n, type, peer, tag, live(comm), &receiving);                   \
    got = finish(receive, got, &receiving, status, 1);                                                        \
    sent = finish(send, sent, &sending, MPI_STATUS_IGNORE, 0);                                                \
    return report(got ? got : sent);                                                                          \
  }                                                                                                           \
  int MPI_Sendrecv_replace##S(void *data, N n, MPI_Datatype type, int target, int label, int peer, int tag,   \
                              MPI_Comm comm, MPI_Status *status) {                                            \
    return PMPI_Sendrecv_replace##S(data, n, type, target, label, peer, tag, blind(comm), status);            \
  }

COLLECTIVES(, int, int)
MESSAGES(, int)
#if MPI_VERSION >= 4 /* mpi4py calls these large-count forms where they exist, and mpi4jax the plain ones */
COLLECTIVES(_c, MPI_Count, MPI_Aint)
MESSAGES(_c, MPI_Count)

int MPI_Isendrecv_c(const void *in, MPI_Count m, MPI_Datatype from, int target, int label, void *out, MESSAGE(MPI_Count),
                    MPI_Request *request) {
  return PMPI_Isendrecv_c(in, m, from, target, label, out, n, type, peer, tag, blind(comm), request);
}
#endif

/* mpi4py's recv is a matched probe, which takes the message, and then a receive that cannot wait. */
static int probe(int peer, int tag, MPI_Comm comm, MPI_Message *message, MPI_Status *status) {
  MPI_Status own;
  if (status == MPI_STATUS_IGNORE) status = &own;
  uint64_t serial = post(comm, RECEIVE, message ? "recv" : "Probe", -1, NO_TYPE, peer, tag);
  if (serial && !message) ring_find(ring, serial)->flags |= PEEK;
  int code, found;
  MPI_Comm on = live(comm);
  if (!cancellable) code = message ? PMPI_Mprobe(peer, tag, on, message, status) : PMPI_Probe(peer, tag, on, status);
  else POLL(code, found, message ? PMPI_Improbe(peer, tag, on, &found, message, status) : PMPI_Iprobe(peer, tag, on, &found, status));
  complete(serial, status, code);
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
  if (!code && *found) complete(post(comm, RECEIVE, "recv", -1, NO_TYPE, peer, tag), status, code);
  return code;
}

/* Waits and tests. TEST sets `done`; FINISHED and INDICES then say which requests ended. */

#define WAITING(FLAGS, IGNORED, WAIT, TEST, FINISHED, INDICES)          \
  Batch batch = open_batch(n, requests, statuses, statuses == IGNORED); \
  int code, done = 1;                                                   \
  mark(batch, requests, ENTERED, FLAGS);                                \
  if (!cancellable) code = WAIT;                                        \
  else POLL(code, done, TEST);                                          \
  return close_batch(batch, requests, FINISHED, INDICES, code, 1 | FLAGS);
#define TESTING(IGNORED, TEST, FINISHED, INDICES)                       \
  Batch batch = open_batch(n, requests, statuses, statuses == IGNORED); \
  int code = TEST;                                                      \
  return close_batch(batch, requests, FINISHED, INDICES, code, 0);

static int test_some(int n, MPI_Request *requests, int *count, int *indices, MPI_Status *statuses, int *done) {
  int code = PMPI_Testsome(n, requests, count, indices, statuses);
  *done = *count != 0;
  return code;
}

int MPI_Wait(MPI_Request *requests, MPI_Status *statuses) {
  int n = 1;
  WAITING(0, MPI_STATUS_IGNORE, PMPI_Wait(requests, batch.statuses), PMPI_Test(requests, &done, batch.statuses), 1, NULL)
}
int MPI_Waitall(int n, MPI_Request requests[], MPI_Status *statuses) {
  WAITING(0, MPI_STATUSES_IGNORE, PMPI_Waitall(n, requests, batch.statuses), PMPI_Testall(n, requests, &done, batch.statuses), n, NULL)
}
int MPI_Waitany(int n, MPI_Request requests[], int *index, MPI_Status *statuses) {
  WAITING(EITHER, MPI_STATUS_IGNORE, PMPI_Waitany(n, requests, index, batch.statuses),
          PMPI_Testany(n, requests, index, &done, batch.statuses), 1, index)
}
int MPI_Waitsome(int n, MPI_Request requests[], int *count, int indices[], MPI_Status statuses[]) {
  WAITING(EITHER, MPI_STATUSES_IGNORE, PMPI_Waitsome(n, requests, count, indices, batch.statuses),
          test_some(n, requests, count, indices, batch.statuses, &done), *count, indices)
}
int MPI_Test(MPI_Request *requests, int *done, MPI_Status *statuses) {
  int n = 1;
  TESTING(MPI_STATUS_IGNORE, PMPI_Test(requests, done, batch.statuses), 1, NULL)
}
int MPI_Testall(int n, MPI_Request requests[], int *done, MPI_Status statuses[]) {
  TESTING(MPI_STATUSES_IGNORE, PMPI_Testall(n, requests, done, batch.statuses), n, NULL)
}
int MPI_Testany(int n, MPI_Request requests[], int *index, int *done, MPI_Status *statuses) {
  TESTING(MPI_STATUS_IGNORE, PMPI_Testany(n, requests, index, done, batch.statuses), 1, index)
}
int MPI_Testsome(int n, MPI_Request requests[], int *count, int indices[], MPI_Status statuses[]) {
  TESTING(MPI_STATUSES_IGNORE, PMPI_Testsome(n, requests, count, indices, batch.statuses), *count, indices)
}
int MPI_Startall(int n, MPI_Request requests[]) {
  for (Comm *comm = comms; comm; comm = comm->next)
    if (comm->persistent) blind(comm->user);
  return PMPI_Startall(n, requests);
}
int MPI_Start(MPI_Request *request) { return MPI_Startall(1, request); }
int MPI_Request_free(MPI_Request *request) {
  conclude(serial_of(*request, 1), MPI_SUCCESS);
  return PMPI_Request_free(request);
}
