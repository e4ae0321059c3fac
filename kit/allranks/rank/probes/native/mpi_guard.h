/* Record a collective, and hold it until all members agree on it. */
#pragma once
#include "mpi_counts.h"

/* The maximum of x and of ~x over all members tells each of them whether all have the same x. */
typedef struct {
  int64_t maxima[4];
  uint32_t balance; /* a sum; see mpi_counts.h */
} Ballot;

static MPI_Datatype ballot_type;
static MPI_Op ballot_op;

static void combine_ballots(void *theirs, void *ours, int *count, MPI_Datatype *type) {
  for (Ballot *from = theirs, *into = ours; from < (Ballot *)theirs + *count; from++, into++) {
    for (int i = 0; i < 4; i++)
      if (from->maxima[i] > into->maxima[i]) into->maxima[i] = from->maxima[i];
    into->balance += from->balance;
  }
}

static void prepare_votes(void) {
  PMPI_Type_contiguous(sizeof(Ballot), MPI_BYTE, &ballot_type), PMPI_Type_commit(&ballot_type);
  PMPI_Op_create(combine_ballots, 1, &ballot_op);
}

typedef struct Vote {
  Ballot ballot;
  MPI_Request request;
  int is_threads; /* another thread than the cell's cast it, so its peers may follow in a later cell */
  struct Vote *next;
} Vote;

static Vote *unanswered; /* of calls that did not wait for them */

/* Carries those votes on, and frees the ones that are over. Returns whether the cell's own all are. */
static int sweep_votes(void) {
  int is_over = 1;
  pthread_mutex_lock(&lock);
  for (Vote **link = &unanswered; *link;) {
    Vote *vote = *link;
    int done = 1;
    PMPI_Test(&vote->request, &done, MPI_STATUS_IGNORE);
    if (done) *link = vote->next, free(vote);
    else link = &vote->next, is_over &= vote->is_threads;
  }
  pthread_mutex_unlock(&lock);
  return is_over;
}

/* That of a communicator from Idup may still be in the making. */
static int await_shadow(Comm *comm) {
  int code = MPI_SUCCESS, done;
  if (comm->shadow_made == MPI_REQUEST_NULL) return code;
  POLL(code, done, PMPI_Test(&comm->shadow_made, &done, MPI_STATUS_IGNORE));
  return code;
}

/* An engine that is detached while it is held goes on as it would without us. */
static int is_released(uint64_t serial) {
  Ring *current = ring;
  return !current || (serial && current->release == serial);
}

static int agree(Comm *comm, uint64_t serial, int64_t signature, int64_t element, uint32_t balance) {
  if (ring->halt && context.depth == OUTER) return refusal;
  int code = await_shadow(comm), done = 0;
  if (code) return code;
  comm->votes++;
  Vote *vote = malloc(sizeof *vote);
  *vote = (Vote){{{signature, ~signature, element, element ? ~element : INT64_MIN}, balance}};
  vote->is_threads = context.flags & BACKGROUND;
  PMPI_Iallreduce(MPI_IN_PLACE, &vote->ballot, 1, ballot_type, ballot_op, comm->shadow, &vote->request);
  POLL(code, (done || vote->is_threads || (context.released |= is_released(serial))),
       PMPI_Test(&vote->request, &done, MPI_STATUS_IGNORE));
  if (code) return code; /* a collective cannot be withdrawn, so the vote's memory must stay */
  if (!done || vote->is_threads) {
    pthread_mutex_lock(&lock);
    vote->next = unanswered, unanswered = vote;
    pthread_mutex_unlock(&lock);
    sweep_votes();
    return MPI_SUCCESS;
  }
  int64_t *maxima = vote->ballot.maxima;
  int is_equal = maxima[0] == ~maxima[1] && (!maxima[2] || maxima[2] == ~maxima[3]);
  code = is_equal && !vote->ballot.balance ? MPI_SUCCESS : refusal;
  free(vote);
  return code;
}

/* Peers may need this rank to carry its early votes to their end. */
void allranks_finish_votes(void) {
  int code = MPI_SUCCESS, done;
  if (unanswered) POLL(code, done, (done = sweep_votes(), MPI_SUCCESS));
  if (code) unanswered = NULL; /* the cell was stopped, and its peers will never come */
}

/* Who may return before the others have arrived. probes/mpi/mpi4py_calls.py has the same numbers. */
enum { AWAITS_ALL, ROOT_MAY_LEAVE, OTHERS_MAY_LEAVE, ANY_MAY_LEAVE, NONBLOCKING };

/* What all members must agree on. */
typedef struct {
  const char *name;
  int style;
  int64_t count;
  MPI_Datatype type;
  const char *reduction;
  int root;
  uint64_t identity; /* if set, it is compared in place of the name */
  const Counts *counts; /* if each member has its own */
} Collective;

#define SIZELESS(NAME, STYLE) ((Collective){NAME, STYLE, -1, NO_TYPE, "", NOBODY})

static int is_permitted(Comm *comm, Collective call) {
  if (context.depth == INNER) return 1;
  if (call.style == NONBLOCKING || call.counts) return 0; /* the wait would be refused; counts are not compared */
  Record record = describe(comm, COLLECTIVE, call.name, call.count, call.type, call.reduction);
  uint64_t signature = mix(mix_text(record.signature, call.name), call.root);
  return context.looking(comm->world, comm->size, mix(signature, comm->id));
}

/* mpi4py broadcasts a pickle's length, and then its bytes. If these are few, no member can fail in between. */
static int is_small_pickle(Collective call) {
  return call.type == MPI_BYTE && call.count <= 1024 && !strcmp(call.name, "Bcast");
}

/* The parts of a pickle method vote again, so that none waits for good for a member whose Python has raised. */
static int enter_part(Comm *comm, Collective call, int votes) {
  if (!votes) return UNLESS_CANCELLED(MPI_SUCCESS);
  return is_small_pickle(call) ? MPI_SUCCESS : agree(comm, 0, 1, 0, 0);
}

/* Returns 0 if the call may go ahead. */
static int enter(Comm *comm, Collective call, uint64_t *serial) {
  *serial = 0;
  if (!comm || !recording()) return MPI_SUCCESS;
  if (context.looking) return is_permitted(comm, call) ? MPI_SUCCESS : refusal;
  int background = context.flags & BACKGROUND;
  /* Another thread is never held. It still votes, since its peers may make their calls from the cell's thread. */
  int votes = ring->guard && cancellable && call.style != NONBLOCKING, held = votes && !background;
  if (context.depth == INNER) return enter_part(comm, call, votes);
  Record record = describe(comm, COLLECTIVE, call.name, call.count, call.type, call.reduction);
  record.state = held ? HELD : ENTERED;
  record.peer = world_rank(comm, call.root);
  record.signature = mix(record.signature, call.identity ? call.identity : mix_text(1, call.name));
  /* A call made while tracing must not pair with an ordinary one that happens to look the same. */
  record.signature = mix(mix(record.signature, call.root), context.flags & TRACING);
  record.seq = background ? ++comm->background_seq : ++comm->seq;
  record.tag = background ? comm->seq + ++comm->from_threads : comm->from_threads;
  comm->nonblocking += call.style == NONBLOCKING;
  record.chain = comm->chain;
  if (!background) comm->chain = comm->chain * 0x100000001B3ULL + record.signature;
  if (call.style == ANY_MAY_LEAVE || call.style == (comm->rank == call.root ? ROOT_MAY_LEAVE : OTHERS_MAY_LEAVE))
    record.flags |= RELEASABLE;
  uint32_t balance = call.counts ? balance_of(comm, call.counts) : 0;
  if (call.counts) record.flags |= UNEVEN, record.device = balance, write_counts(comm, call.counts, balance, 0);
  *serial = ring_append(ring, record);
  context.released = 0;
  if (!votes) return UNLESS_CANCELLED(MPI_SUCCESS);
  /* Votes pair up in their order. Calls that cast none must be as many on all ranks, too. */
  int code = agree(comm, *serial, mix(record.signature, comm->nonblocking), record.element, balance);
  if (!held) return code;
  if (code == refusal && call.counts) write_counts(comm, call.counts, balance, 1);
  Record *held_record = record_of(*serial);
  if (held_record && context.released) held_record->flags |= RELEASED;
  if (held_record && !code) ring_advance(ring, *serial, ENTERED);
  return code;
}

/* The same for a blocking call on a communicator that may be untraced. `comm` is `traced(handle)`. */
static int enter_on(MPI_Comm handle, Comm *comm, Collective call, uint64_t *serial) {
  if (comm) return enter(comm, call, serial);
  *serial = untraced_on(handle, call.name);
  return MPI_SUCCESS;
}

static int leave(uint64_t serial, int code) {
  /* An unguarded call that returns after the verdict may have been answered with dummy data. */
  if (!code && serial && cancelled() && !ring->guard) code = refusal;
  conclude(serial, code);
  return report(code);
}
