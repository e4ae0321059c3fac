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

static Handle look_up(uintptr_t key, int remove) {
  pthread_mutex_lock(&lock);
  Handle **link = bucket(key), *entry;
  while ((entry = *link) && entry->key != key) link = &entry->next;
  Handle handle = entry ? *entry : (Handle){0};
  if (entry && remove) *link = entry->next, free(entry);
  pthread_mutex_unlock(&lock);
  if (handle.trace != trace) handle.serial = handle.exchange.send = 0;
  return handle;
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
