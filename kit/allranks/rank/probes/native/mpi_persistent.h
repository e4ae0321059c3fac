/* Persistent requests. Each start is recorded like the non-blocking call that it stands for. */
#pragma once
#include "mpi_guard.h"
#include "mpi_messages.h"

typedef struct Persistent {
  int kind;
  Collective call; /* a message uses its name, count and type */
  Disguise disguise;
  /* The rest is for messages alone. */
  void *data;
  int peer, tag;
  MPI_Comm bound;
  int (*make)(struct Persistent *, MPI_Request *);
} Persistent;

static void keep_persistent(MPI_Request request, Handle handle, Persistent persistent) {
  /* The program may free its datatype at once. */
  if (is_derived(persistent.call.type)) PMPI_Type_dup(persistent.call.type, &persistent.call.type);
  persistent.disguise = context.disguise;
  handle.persistent = malloc(sizeof persistent);
  *handle.persistent = persistent;
  remember((uintptr_t)request, handle);
}

/* Ranks may start their persistent collectives in different orders, so each has a sequence of its own. */
static inline void keep_collective(MPI_Request request, MPI_Comm user, const char *name, Collective call) {
  call.name = name, call.style = NONBLOCKING, call.counts = NULL; /* those were compared when it was made */
  if (comm_of(user)) keep_persistent(request, made_on(user), (Persistent){COLLECTIVE, call});
}

static int init_message(Persistent message, MPI_Comm user, MPI_Request *request) {
  message.bound = live(user);
  int code = message.make(&message, request);
  if (!code && comm_of(user)) keep_persistent(*request, (Handle){.comm = retain(comm_of(user))}, message);
  return code;
}

#define PERSISTENT_MESSAGE(NAME, KIND, DATA, S, N)                                                              \
  static int make_##NAME##S(Persistent *p, MPI_Request *request) {                                              \
    return PMPI_##NAME##_init##S(p->data, p->call.count, p->call.type, p->peer, p->tag, p->bound, request);     \
  }                                                                                                             \
  int MPI_##NAME##_init##S(DATA data, MESSAGE(N), MPI_Request *request) {                                       \
    Collective call = {.name = "persistent " #NAME, .count = n, .type = type};                                  \
    return init_message((Persistent){KIND, call, {0}, (void *)data, peer, tag, .make = make_##NAME##S}, comm, request); \
  }

#define PERSISTENT_MESSAGES(S, N)                                                                       \
  PERSISTENT_MESSAGE(Send, SEND, const void *, S, N) PERSISTENT_MESSAGE(Ssend, SEND, const void *, S, N)  \
  PERSISTENT_MESSAGE(Bsend, SEND, const void *, S, N) PERSISTENT_MESSAGE(Rsend, SEND, const void *, S, N) \
  PERSISTENT_MESSAGE(Recv, RECEIVE, void *, S, N)

PERSISTENT_MESSAGES(, int)
#if HAS_Send_init_c
PERSISTENT_MESSAGES(_c, MPI_Count)
#endif

/* A stopped cell has moved the communicator's traffic, and may have left the request active. So make it anew. */
static int rebind(Handle handle, MPI_Request *request) {
  if (handle.serial && handle.persistent->kind == RECEIVE) PMPI_Cancel(request);
  PMPI_Request_free(request);
  handle.persistent->bound = handle.comm->live;
  return handle.persistent->make(handle.persistent, request);
}

int MPI_Start(MPI_Request *request) {
  if (!look_up((uintptr_t)*request, KEEP).persistent) return PMPI_Start(request);
  Handle handle = look_up((uintptr_t)*request, REMOVE); /* the handle may change */
  Persistent *p = handle.persistent;
  uint64_t serial;
  int code = MPI_SUCCESS;
  context.disguise = p->disguise;
  if (p->kind == COLLECTIVE) {
    code = enter(handle.sequence, p->call, &serial);
  } else {
    serial = post(handle.comm, p->kind, p->call.name, p->call.count, p->call.type, p->peer, p->tag);
    if (p->bound != handle.comm->live) code = rebind(handle, request), forget_records(&handle);
  }
  context.disguise.is_used = 0;
  Handle begun = handle;
  forget_records(&begun);
  begun.serial = serial, begun.buffer = (Buffer){0}, begun.is_checked = begun.is_withdrawn = 0;
  if (!code) code = UNLESS_CANCELLED(PMPI_Start(request));
  if (code) remember((uintptr_t)*request, handle);
  else if (p->kind != COLLECTIVE)
    watch_message(&begun, handle.comm, p->kind, p->call.name, p->data, p->call.count, p->call.type);
  return track_as(begun, code, request);
}

int MPI_Startall(int n, MPI_Request requests[]) {
  int code = MPI_SUCCESS;
  for (int i = 0; i < n && !code; i++) code = MPI_Start(&requests[i]);
  return code;
}

int MPI_Request_free(MPI_Request *request) {
  check_buffers((uintptr_t)*request);
  Handle handle = look_up((uintptr_t)*request, REMOVE);
  note_no_wait(handle.serial);
  conclude(handle.serial, MPI_SUCCESS), conclude(handle.exchange.send, MPI_SUCCESS);
  if (handle.persistent && is_derived(handle.persistent->call.type)) PMPI_Type_free(&handle.persistent->call.type);
  free(handle.persistent), dispose(handle);
  return PMPI_Request_free(request);
}
