/* What the shim keeps for each communicator. */
#pragma once
#include "mpi_describe.h"

typedef struct Comm {
  uint64_t id;
  uint64_t children, opened;             /* how many communicators, and other objects, were made from it */
  uint64_t seq, chain, *sent, *received; /* of `cell`; the last two by peer */
  uint64_t from_threads, nonblocking;    /* how many of that cell's collectives were such */
  uint64_t background_seq;
  uint32_t cell;
  uint32_t blind;         /* the last cell in which it carried untraced messages */
  unsigned trace;         /* the last trace that it was described in */
  int size, rank, *world; /* each member's rank in the world */
  int users;              /* the program's handle, and the files, windows and persistent requests on it */
  int has_context;
  int unlabelled; /* Idup made it, so it could not take our attribute yet */
  char name[40];
  MPI_Comm user;   /* the handle that the program holds, until it frees it */
  MPI_Comm live;   /* where its traffic goes: the same, until a stopped cell retires it */
  MPI_Comm shadow; /* where the guard votes */
  MPI_Request shadow_made;
  int64_t votes; /* how many this rank has cast on the shadow */
  struct Comm *next;
} Comm;

static Comm *comms; /* in order of creation, which all members agree on */
static int comm_key = MPI_KEYVAL_INVALID;
static int cancellable; /* a notebook's rank: it polls instead of blocking, and can vote */
static int context_key, renewing;
static MPI_Comm pristine; /* a world on which nothing ever hangs */

static Comm *label_at_first_use(MPI_Comm handle) {
  pthread_mutex_lock(&lock);
  Comm *comm = comms;
  while (comm && !(comm->unlabelled && comm->user == handle)) comm = comm->next;
  pthread_mutex_unlock(&lock);
  if (comm) PMPI_Comm_set_attr(handle, comm_key, comm), comm->unlabelled = 0;
  return comm;
}

static int catch_up(void); /* in mpi_start.h */

/* NULL for communicators that are not traced, such as intercommunicators. */
static Comm *comm_of(MPI_Comm handle) {
  if (handle == MPI_COMM_NULL || (comm_key == MPI_KEYVAL_INVALID && !catch_up())) return NULL;
  Comm *comm;
  int found = 0;
  PMPI_Comm_get_attr(handle, comm_key, &comm, &found);
  return found ? comm : label_at_first_use(handle);
}

static MPI_Comm live(MPI_Comm handle) {
  Comm *comm = comm_of(handle);
  return comm ? comm->live : handle;
}

static Comm *comm_by_id(uint64_t id) {
  pthread_mutex_lock(&lock);
  Comm *comm = comms;
  while (comm && comm->id != id) comm = comm->next;
  pthread_mutex_unlock(&lock);
  return comm;
}

static Comm *new_comm(uint64_t id, int size, int rank, const int *world, const char *name) {
  Comm *comm = malloc(sizeof *comm);
  *comm = (Comm){.id = id, .size = size, .rank = rank, .users = 1, .shadow_made = MPI_REQUEST_NULL};
  comm->world = memcpy(malloc(size * sizeof(int)), world, size * sizeof(int));
  comm->sent = calloc(2 * size, sizeof(uint64_t));
  comm->received = comm->sent + size;
  snprintf(comm->name, sizeof comm->name, "%s", name);
  return comm;
}

static void delete_comm(Comm *comm) {
  if (comm) free(comm->world), free(comm->sent), free(comm);
}

/* A sequence of its own among the same ranks, for collectives that they may start in any order with the others. */
static Comm *new_sequence(Comm *comm, uint64_t number) {
  return new_comm(mix(mix_text(comm->id, "sequence"), number), comm->size, comm->rank, comm->world, comm->name);
}

/* Lists `handle`, which has the same members as `like`. */
static Comm *enlist(MPI_Comm handle, MPI_Comm like, uint64_t lineage, const char *name) {
  int size, rank;
  MPI_Group own, world;
  PMPI_Comm_size(like, &size), PMPI_Comm_rank(like, &rank);
  PMPI_Comm_group(like, &own), PMPI_Comm_group(MPI_COMM_WORLD, &world);
  int *ranks = malloc(2 * size * sizeof(int)), *in_world = ranks + size;
  for (int i = 0; i < size; i++) ranks[i] = i;
  PMPI_Group_translate_ranks(own, size, ranks, world, in_world);
  PMPI_Group_free(&own), PMPI_Group_free(&world);
  uint64_t id = lineage;
  for (int i = 0; i < size; i++) id = mix(id, in_world[i]);
  while (comm_by_id(id)) id = mix(id, 1);
  Comm *comm = new_comm(id, size, rank, in_world, name);
  free(ranks);
  comm->user = comm->live = handle;
  comm->unlabelled = 1;
  pthread_mutex_lock(&lock);
  Comm **last = &comms;
  while (*last) last = &(*last)->next;
  *last = comm;
  pthread_mutex_unlock(&lock);
  return comm;
}

/* Start to trace a new communicator. Collective over its members. */
static void adopt(MPI_Comm handle, uint64_t lineage, const char *name) {
  Comm *comm = enlist(handle, handle, lineage, name);
  if (cancellable) PMPI_Comm_dup(handle, &comm->shadow);
  label_at_first_use(handle);
}

typedef struct {
  uint64_t lineage;
  char name[64];
} Child;

static Child next_child(Comm *parent) {
  Child child = {mix(parent->id, ++parent->children)};
  int top = parent->user == MPI_COMM_WORLD;
  snprintf(child.name, sizeof child.name, "%s%c%d", top ? "comm" : parent->name, top ? ' ' : '.', (int)parent->children);
  return child;
}

static void adopt_child(MPI_Comm parent_handle, MPI_Comm made) {
  Comm *parent = comm_of(parent_handle);
  if (!parent) return;
  Child child = next_child(parent);
  if (made != MPI_COMM_NULL) adopt(made, child.lineage, child.name);
}

/* The same without waiting, for a copy that Idup has only begun to make. */
static void adopt_unfinished_copy(MPI_Comm parent_handle, MPI_Comm made) {
  Comm *parent = comm_of(parent_handle);
  if (!parent) return;
  Child child = next_child(parent);
  Comm *comm = enlist(made, parent_handle, child.lineage, child.name);
  if (cancellable) PMPI_Comm_idup(parent->shadow, &comm->shadow, &comm->shadow_made);
}

static Comm *retain(Comm *comm) {
  if (comm) __atomic_add_fetch(&comm->users, 1, __ATOMIC_RELAXED);
  return comm;
}

static void release(Comm *comm) {
  if (!comm || __atomic_sub_fetch(&comm->users, 1, __ATOMIC_ACQ_REL)) return;
  pthread_mutex_lock(&lock);
  Comm **link = &comms;
  while (*link != comm) link = &(*link)->next;
  *link = comm->next;
  pthread_mutex_unlock(&lock);
  int made = 0;
  if (cancellable) PMPI_Test(&comm->shadow_made, &made, MPI_STATUS_IGNORE);
  if (made) PMPI_Comm_free(&comm->shadow);
  if (made || !cancellable) delete_comm(comm); /* otherwise MPI has yet to write the shadow's handle into it */
}

/* Ready a communicator for a record: describe it once, and start its counts again in each cell. */
static void prepare(Comm *comm, uint32_t cell) {
  if (comm->trace != trace) {
    char *ranks = malloc(12 * comm->size + 1), *end = ranks;
    for (int first = 0, last; first < comm->size; first = last + 1) {
      for (last = first; last + 1 < comm->size && comm->world[last + 1] == comm->world[last] + 1;) last++;
      end += sprintf(end, last > first ? ",%d-%d" : ",%d", comm->world[first], comm->world[last]);
    }
    write_entry("{\"entry\":\"group\",\"id\":%llu,\"ranks\":\"%s\",\"name\":\"%s\"}\n", (unsigned long long)comm->id,
                ranks + 1, comm->name);
    free(ranks);
    comm->trace = trace;
    comm->blind = comm->background_seq = 0;
    comm->cell = ~cell;
  }
  if (comm->cell != cell) {
    comm->cell = cell;
    comm->seq = comm->chain = comm->from_threads = comm->nonblocking = 0;
    memset(comm->sent, 0, 2 * comm->size * sizeof(uint64_t));
  }
}
