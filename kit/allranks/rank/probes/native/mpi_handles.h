/* What the shim keeps for each request, file and window, by its handle. */
#pragma once
#include "mpi_buffers.h"

typedef struct Handle {
  uintptr_t key;
  int known;       /* 0 in the answer for a handle that is not in the table */
  unsigned trace;  /* that the serials belong to */
  uint64_t serial; /* a request's record */
  Buffer buffer;   /* that it sends from */
  int is_checked;  /* with all older entries of its key */
  Target target;   /* that it receives into */
  uint64_t awaits; /* the id of the communicator on which it is an open receive */
  int is_withdrawn;
  struct {
    uint64_t send; /* its second record */
    int used, source, tag;
  } exchange; /* of Isendrecv */
  struct Persistent *persistent;
  Comm *comm;      /* that a file, window or persistent request was made on; NULL if that is untraced */
  Comm *sequence;  /* for its non-blocking collectives */
  uint64_t number; /* among all that were made on `comm` */
  int alone;       /* `comm` has no other rank */
  struct Handle *next;
} Handle;

/* A key may occur several times: MPI gives one handle to all requests that are complete at once. */
static Handle *handles[1024];

static Handle **bucket(uintptr_t key) { return &handles[(mix(1, key) >> 1) % 1024]; }

static void remember(uintptr_t key, Handle handle) {
  Handle *entry = malloc(sizeof *entry);
  *entry = handle;
  entry->key = key, entry->known = 1, entry->trace = trace;
  pthread_mutex_lock(&lock);
  entry->next = *bucket(key);
  *bucket(key) = entry;
  pthread_mutex_unlock(&lock);
}

enum { KEEP, REMOVE };

static Handle **link_to(uintptr_t key) {
  Handle **link = bucket(key);
  while (*link && (*link)->key != key) link = &(*link)->next;
  return link;
}

static void forget_records(Handle *handle) {
  handle->serial = handle->exchange.send = handle->awaits = 0;
  handle->target.call = NULL;
}

static Handle copy_of(const Handle *entry) {
  Handle handle = entry ? *entry : (Handle){0};
  if (handle.trace != trace) forget_records(&handle);
  return handle;
}

static Handle look_up(uintptr_t key, int remove) {
  pthread_mutex_lock(&lock);
  Handle **link = link_to(key), *entry = *link, handle = copy_of(entry);
  if (entry && remove) *link = entry->next, free(entry);
  pthread_mutex_unlock(&lock);
  return handle;
}

/* An entry of this key whose records are still open. The table keeps it without them. */
static Handle take_records(uintptr_t key) {
  pthread_mutex_lock(&lock);
  Handle *entry = *bucket(key);
  while (entry && !(entry->key == key && (entry->serial || entry->exchange.send || entry->is_withdrawn)))
    entry = entry->next;
  Handle handle = copy_of(entry);
  if (entry) forget_records(entry);
  pthread_mutex_unlock(&lock);
  return handle;
}

/* Finds each open receive on a communicator once. Returns 0 after the last. */
static int take_receive(uint64_t group, uintptr_t *key) {
  int found = 0;
  pthread_mutex_lock(&lock);
  for (int i = 0; i < 1024 && !found; i++)
    for (Handle *entry = handles[i]; entry && !found; entry = entry->next)
      if (entry->awaits == group) found = 1, entry->awaits = 0, *key = entry->key;
  pthread_mutex_unlock(&lock);
  return found;
}

/* For a receive that is cancelled: by us, or by the program. Returns whether we had done so before. */
static int set_withdrawn(uintptr_t key, int is_withdrawn) {
  pthread_mutex_lock(&lock);
  Handle *entry = *link_to(key);
  int was_withdrawn = entry && entry->is_withdrawn;
  if (entry) entry->is_withdrawn = is_withdrawn, entry->awaits = 0;
  pthread_mutex_unlock(&lock);
  return was_withdrawn;
}

/* When a request ends. Of several with one handle it may be any, and the program may now write to that one's buffer.
 * So this is the last look at all of them. */
static void check_buffers(uintptr_t key) {
  pthread_mutex_lock(&lock);
  for (Handle *entry = *bucket(key); entry; entry = entry->next) {
    if (entry->key != key) continue;
    if (entry->is_checked) break;
    if (entry->trace == trace && has_changed(entry->buffer)) note_change(entry->serial);
    entry->is_checked = 1;
  }
  pthread_mutex_unlock(&lock);
}

/* The entry for an object that all members of a communicator have just made together. It may outlive their handle. */
static Handle made_on(MPI_Comm user) {
  Handle handle = {.comm = retain(comm_of(user)), .alone = !has_peers(user)};
  if (handle.comm) {
    handle.number = ++handle.comm->opened;
    handle.sequence = new_sequence(handle.comm, handle.number);
  }
  return handle;
}

static void dispose(Handle handle) { release(handle.comm), delete_comm(handle.sequence); }
