/* The ring of trace/records.py, for writers in C. Python creates it and passes its address. */
#pragma once
#include <stdint.h>
#include <time.h>

enum { COLLECTIVE = 1, SEND = 5, RECEIVE = 6, MARK = 9, UNTRACED = 11 };
enum { HELD = 1, ENTERED, PENDING, DONE, FAILED, REFUSED };
enum { BACKGROUND = 1, TRACING = 2, IN_PROGRAM = 8, RELEASABLE = 16, RELEASED = 32, EITHER = 64, PEEK = 128 };
enum { CHANGED = 512, UNEVEN = 1024, TESTED = 2048, MATCHED = 4096 };
enum { FREEZE = 1, CANCEL };
enum { NOBODY = -1, ANY = -2 };

typedef struct {
  uint64_t serial;
  int64_t start, entered, end;
  uint64_t group, seq, signature, chain, operation, site;
  int64_t count;
  uint32_t cell;
  int32_t peer, tag, code;
  uint32_t element, thread;
  int32_t device;
  uint8_t kind, state;
  uint16_t flags;
} Record;

typedef struct {
  char magic[8];
  uint32_t format, record_size;
  uint64_t capacity, count;
  volatile uint8_t halt;  /* set by the agent */
  volatile uint8_t guard; /* whether this cell is guarded */
  uint8_t lock, unused;
  volatile uint32_t cell;
  volatile uint64_t release; /* the serial of a held record that may go; set by the agent */
  uint64_t reserved[2];
  Record records[];
} Ring;

_Static_assert(sizeof(Record) == 120 && sizeof(Ring) == 64, "the layout of trace/records.py");

static inline int64_t now_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

/* Fills in serial, times and cell, and returns the serial. The count grows only once the record is whole. */
static inline uint64_t ring_append(Ring *ring, Record record) {
  record.start = now_ns();
  record.entered = record.state == HELD ? 0 : record.start;
  record.cell = ring->cell;
  while (__atomic_test_and_set(&ring->lock, __ATOMIC_ACQUIRE)) {
  }
  record.serial = ring->count + 1;
  ring->records[ring->count % ring->capacity] = record;
  __atomic_store_n(&ring->count, record.serial, __ATOMIC_RELEASE);
  __atomic_clear(&ring->lock, __ATOMIC_RELEASE);
  return record.serial;
}

/* The record with this serial, or NULL once it has been overwritten. */
static inline Record *ring_find(Ring *ring, uint64_t serial) {
  Record *record = &ring->records[(serial - 1) % ring->capacity];
  return serial && record->serial == serial ? record : 0;
}

static inline void advance_record(Record *record, uint8_t state, int64_t now) {
  if (state == ENTERED) record->entered = now;
  if (state >= DONE) record->end = now;
  __atomic_store_n(&record->state, state, __ATOMIC_RELEASE);
}

static inline void ring_advance(Ring *ring, uint64_t serial, uint8_t state) {
  Record *record = ring_find(ring, serial);
  if (record) advance_record(record, state, state == PENDING ? 0 : now_ns());
}
