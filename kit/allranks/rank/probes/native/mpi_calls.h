/* Record a call before it reaches MPI and when it ends, and wait in a way that can be cancelled. */
#pragma once
#include <sched.h>

#include "mpi_comms.h"
#include "mpi_python.h"

static Ring *ring;  /* NULL while nothing is traced */
static int refusal, withdrawal; /* our MPI error codes: for a call that was stopped, and for a stranded receive */

enum { OUTER, INNER, UNSEEN }; /* the parts of one pickle method are INNER; our own calls are UNSEEN */

/* Takes a collective's members and signature, and says whether it may go ahead. */
typedef int Permit(const int *members, int size, uint64_t signature);

/* An array that is copied whole under another type's name arrives unharmed, if its peer holds the same. */
typedef struct {
  int is_used;
  MPI_Datatype declared, held;
} Disguise;

static __thread struct {
  Permit *looking; /* set while the user inspects the rank: calls are refused unless permitted, and not recorded */
  uint64_t site, outer;
  int flags, depth, released, error;
  int is_pickled; /* the buffer is mpi4py's own, which frees it along with a dropped request */
  Disguise disguise;
} context;

static int recording(void) { return ring && context.depth != UNSEEN; }

static Comm *traced(MPI_Comm handle) { return recording() ? comm_of(handle) : NULL; }

/* While looking, the parts of a pickle method are reached only once it has been permitted. */
static int cancelled(void) { return recording() && (context.looking ? context.depth != INNER : ring->halt >= CANCEL); }

#define UNLESS_CANCELLED(CALL) (cancelled() ? refusal : CALL)

/* Some libraries build MPI-IO and windows on MPI's own public calls, which are none of the program's. */
#define HIDDEN(CALL)              \
  ({                              \
    int outside = context.depth;  \
    context.depth = UNSEEN;       \
    int result = CALL;            \
    context.depth = outside;      \
    result;                       \
  })

/* Try again at once or yield at first, for latency; then sleep, so that ranks may outnumber cores. */
static void rest(int64_t *since) {
  int64_t now = now_ns(), waited = now - (*since ? *since : (*since = now));
  if (waited < 5000) return;
  if (waited < 300000) sched_yield();
  else usleep(waited < 100000000 ? 50 : 500);
}

/* Evaluates ATTEMPT until it sets `done`, fails or is cancelled. */
#define POLL(code, done, ATTEMPT)                                     \
  for (int64_t since = 0; !(code = (ATTEMPT)) && !done; rest(&since)) \
    if (cancelled() && (code = refusal)) break

/* mpi4jax aborts the job on any error. In a notebook it hears "success", and the program fails instead. */
static int report(int code) {
  if (!code || !cancellable || !(context.flags & IN_PROGRAM)) return code;
  context.error = code;
  return MPI_SUCCESS;
}

static Record *record_of(uint64_t serial) { return ring && serial ? ring_find(ring, serial) : NULL; }

/* A C library turns a refusal into an error of its own. So we ask Python which exception it was handling before. */
static struct {
  void *(*ask)(void);
  pthread_t thread;
  void *answer;
} first_refusal;

static void note_refusal(void) {
  if (!first_refusal.ask || first_refusal.answer || context.looking || context.flags & IN_PROGRAM) return;
  if (pthread_equal(first_refusal.thread, pthread_self())) first_refusal.answer = first_refusal.ask();
}

static void conclude(uint64_t serial, int code) {
  if (code && code == refusal) note_refusal();
  Record *record = record_of(serial);
  if (!record) return;
  record->code = code == refusal ? 0 : code;
  ring_advance(ring, serial, !code ? DONE : code == refusal ? REFUSED : FAILED);
}

static uint32_t this_thread(void) { return (uintptr_t)pthread_self() >> 12; }

/* Calls through mpi4py and mpi4jax bring their site. Any other comes from a C library. */
static uint64_t site_now(void) {
  if (context.site || context.looking || context.flags & IN_PROGRAM || !recording()) return context.site;
  return python_site();
}

static inline Record new_record(int kind) {
  return (Record){.kind = kind, .state = ENTERED, .site = site_now(), .flags = context.flags,
                  .thread = this_thread(), .peer = NOBODY, .device = NOBODY};
}

static Element element_held(MPI_Datatype type) {
  int is_disguised = context.disguise.is_used && type == context.disguise.declared;
  return element_of(is_disguised ? context.disguise.held : type);
}

/* Counts the like calls from one stack in this cell, from 1. The upper half of a site's id stands for its stack. */
static int32_t next_number(uint64_t site, uint64_t operation) {
  enum { COUNTERS = 4096, ATTEMPTS = 8 };
  static struct Counter {
    uint64_t id;
    uint32_t cell;
    int32_t calls;
  } counters[COUNTERS];
  if (!site || context.looking || context.flags & (BACKGROUND | TRACING | IN_PROGRAM)) return NOBODY;
  uint64_t id = mix(site >> 32, operation);
  for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
    struct Counter *counter = &counters[((id >> 1) + attempt) % COUNTERS];
    if (!counter->id || counter->cell != ring->cell) *counter = (struct Counter){id, ring->cell, 0};
    if (counter->id == id) return counter->calls < INT32_MAX ? ++counter->calls : NOBODY;
  }
  return NOBODY;
}

/* A count that may differ between ranks. It is below 0; -1 also stands for none at all. */
#define OWN_COUNT(COUNT) (-1 - (int64_t)(COUNT))

/* The signature covers the size, unless that is the rank's own, and the reduction. Types are then compared loosely. */
static inline Record describe(Comm *comm, int kind, const char *name, int64_t count, MPI_Datatype type,
                              const char *reduction) {
  Record record = new_record(kind);
  Element element = {"", 0, 1};
  MPI_Count size = 0;
  if (count != -1 && type != NO_TYPE) element = element_held(type), PMPI_Type_size_x(type, &size);
  prepare(comm, ring->cell);
  record.group = comm->id;
  record.count = (count < 0 ? OWN_COUNT(count) : count) * size / element.size;
  if (record.count) record.element = count < 0 ? reading_of(element) : element.hash;
  record.operation = operation_id(name, element.name, reduction);
  record.device = next_number(record.site, record.operation);
  record.signature = mix(mix_text(1, reduction), count < 0 ? 0 : count * size);
  return record;
}

static int world_rank(Comm *comm, int rank) { return rank >= 0 && rank < comm->size ? comm->world[rank] : NOBODY; }

/* Calls that may wait, though we cannot say for whom. They are never held or refused. */

static uint64_t untraced(const char *name, int flags) {
  if (!ring || context.depth != OUTER || context.looking) return 0;
  Record record = new_record(UNTRACED);
  record.flags |= flags;
  record.operation = operation_id(name, "", "");
  return ring_append(ring, record);
}

/* Whether a call on this communicator can wait for anyone: MPI_COMM_SELF and its copies are not traced either. */
static int has_peers(MPI_Comm handle) {
  int inter = 0, size = 0;
  if (handle != MPI_COMM_NULL) PMPI_Comm_test_inter(handle, &inter), PMPI_Comm_size(handle, &size);
  return inter || size > 1;
}

static uint64_t untraced_on(MPI_Comm handle, const char *name) {
  return recording() && has_peers(handle) ? untraced(name, 0) : 0;
}

#define RECORD_AS_UNTRACED(NAME, CALL) \
  ({                                   \
    uint64_t own = untraced(NAME, 0);  \
    int outcome = HIDDEN(CALL);        \
    conclude(own, outcome);            \
    outcome;                           \
  })

/* In these headers S is a function's suffix, N the type of its counts and D that of its displacements. */
#define UNTRACED_CALL(NAME, S, PARAMETERS, ...) \
  IF_HAS(NAME##S)(int MPI_##NAME##S PARAMETERS { return RECORD_AS_UNTRACED(#NAME, PMPI_##NAME##S(__VA_ARGS__)); })
