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
  struct Handle *next;     /* the newest entry of the bucket's next key */
  struct Handle *older;    /* of the same key: MPI gives one handle to all requests that are complete at once */
  struct Handle *shortcut; /* an older one, with none between that has open records */
  uint64_t depth;          /* how many older ones there are */
} Handle;

/* A hash table, which grows. The functions that return its entries or links need the lock. */
static Handle *first_buckets[1024], **buckets = first_buckets;
static size_t bucket_count = 1024, key_count;

/* The link to the newest entry of a key, or else the end of its bucket. */
static Handle **link_to(uintptr_t key) {
  Handle **link = &buckets[mix(1, key) >> 1 & (bucket_count - 1)];
  while (*link && (*link)->key != key) link = &(*link)->next;
  return link;
}

static void grow_table(void) {
  Handle **old = buckets;
  size_t old_count = bucket_count;
  buckets = calloc(bucket_count *= 4, sizeof *buckets);
  for (size_t i = 0; i < old_count; i++) {
    while (old[i]) {
      Handle *entry = old[i];
      old[i] = entry->next, entry->next = NULL;
      *link_to(entry->key) = entry;
    }
  }
  if (old != first_buckets) free(old);
}

/* A program may drop the requests of its small sends. Those whose records have left the ring need no entries. */
static void keep_only_newest(Handle *entry, uint64_t count) {
  Handle **link = &entry;
  for (; count; link = &(*link)->older) {
    (*link)->depth = --count;
    (*link)->shortcut = count ? (*link)->older : NULL;
  }
  while (*link) {
    Handle *dropped = *link;
    *link = dropped->older;
    free(dropped);
  }
}

static void remember(uintptr_t key, Handle handle) {
  Handle *entry = malloc(sizeof *entry);
  *entry = handle;
  entry->key = key, entry->known = 1, entry->trace = trace;
  pthread_mutex_lock(&lock);
  Handle **link = link_to(key), *older = *link;
  entry->older = entry->shortcut = older;
  entry->next = older ? older->next : NULL;
  entry->depth = older ? older->depth + 1 : 0;
  *link = entry;
  if (!older && ++key_count > bucket_count) grow_table();
  if (ring && entry->depth > ring->capacity + ring->capacity / 4) keep_only_newest(entry, ring->capacity);
  pthread_mutex_unlock(&lock);
}

static void remove_entry(Handle **link) {
  Handle *entry = *link;
  if (entry->older) entry->older->next = entry->next, *link = entry->older;
  else *link = entry->next, key_count--;
  free(entry);
}

enum { KEEP, REMOVE };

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
  if (entry && remove) remove_entry(link);
  pthread_mutex_unlock(&lock);
  return handle;
}

/* An entry of this key whose records are still open. The table keeps it without them. */
static Handle take_records(uintptr_t key) {
  pthread_mutex_lock(&lock);
  Handle *newest = *link_to(key), *entry = newest;
  while (entry && !(entry->serial || entry->exchange.send || entry->is_withdrawn)) entry = entry->shortcut;
  if (entry != newest) newest->shortcut = entry;
  Handle handle = copy_of(entry);
  if (entry) forget_records(entry);
  pthread_mutex_unlock(&lock);
  return handle;
}

/* Finds each open receive on a communicator once, from this bucket on. Returns 0 after the last. */
static int take_receive(uint64_t group, size_t *bucket, uintptr_t *key) {
  Handle *found = NULL;
  pthread_mutex_lock(&lock);
  while (!found && *bucket < bucket_count) {
    for (Handle *newest = buckets[*bucket]; newest && !found; newest = newest->next)
      for (Handle *entry = newest; entry && !found; entry = entry->older)
        if (entry->awaits == group) found = entry;
    if (found) found->awaits = 0, *key = found->key;
    else ++*bucket;
  }
  pthread_mutex_unlock(&lock);
  return found != NULL;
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
  for (Handle *entry = *link_to(key); entry && !entry->is_checked; entry = entry->older) {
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
