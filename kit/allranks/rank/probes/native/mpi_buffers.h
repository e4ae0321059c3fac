/* Notice a send buffer that changes while MPI may still read it. */
#pragma once
#include "checksum.h"
#include "mpi_misuse.h"

enum { CHUNK = 4096, SAMPLED_CHUNKS = 8 };

static int64_t buffer_budget; /* bytes left in this cell; after that, large buffers are only sampled */

typedef struct {
  const char *start; /* NULL if it is not watched */
  int64_t length;
  int64_t stride; /* from one sample to the next; 0 if it is read whole */
  uint64_t checksum;
} Buffer;

/* Returns 0 for memory that cannot be read. */
static uint64_t checksum_of(Buffer buffer) {
  if (!is_readable(buffer.start, buffer.length)) return 0;
  if (!buffer.stride) return add_bytes(1, buffer.start, buffer.length);
  return add_pieces(1, (Pieces){buffer.start, CHUNK / BLOCK, SAMPLED_CHUNKS, buffer.stride});
}

/* Only a buffer without gaps: the program may write to what lies between the rows of a halo. */
static Buffer watch_buffer(const void *data, int64_t count, MPI_Datatype type) {
  MPI_Count size, bound, extent, first, span;
  if (!checks_buffers || context.is_pickled || count <= 0 || type == NO_TYPE) return (Buffer){0};
  PMPI_Type_size_x(type, &size), PMPI_Type_get_extent_x(type, &bound, &extent);
  PMPI_Type_get_true_extent_x(type, &first, &span);
  if (!size || span != size || (count > 1 && extent != size)) return (Buffer){0};
  Buffer buffer = {(const char *)data + first, count * size};
  if (buffer.length <= buffer_budget) buffer_budget -= buffer.length;
  else if (buffer.length > SAMPLED_CHUNKS * CHUNK) buffer.stride = (buffer.length - CHUNK) / (SAMPLED_CHUNKS - 1);
  buffer.checksum = checksum_of(buffer);
  return buffer.checksum ? buffer : (Buffer){0};
}

static int has_changed(Buffer buffer) {
  uint64_t checksum = buffer.start ? checksum_of(buffer) : 0;
  return checksum && checksum != buffer.checksum;
}

static void note_change(uint64_t serial) {
  Record *record = record_of(serial);
  if (record) record->flags |= CHANGED;
}

static int is_sent_with_changes(Buffer earlier, Buffer now) {
  if (earlier.start != now.start) return 0;
  if (earlier.length == now.length && earlier.stride == now.stride) return earlier.checksum != now.checksum;
  return has_changed(earlier);
}

/* A request that was dropped is never waited for. But its buffer may be sent again, while MPI has yet to read it. */
static void check_reuse(Buffer buffer, uint64_t serial, MPI_Request request) {
  static __thread struct Earlier {
    Buffer buffer;
    uint64_t serial;
    unsigned trace;
    MPI_Request request;
  } sends[64];
  if (!buffer.start) return;
  struct Earlier *earlier = &sends[(mix(1, (uintptr_t)buffer.start) >> 1) % 64];
  Record *record = earlier->trace == trace ? record_of(earlier->serial) : NULL;
  if (record && record->state == PENDING && is_sent_with_changes(earlier->buffer, buffer)) {
    int is_sent = 1;
    PMPI_Request_get_status(earlier->request, &is_sent, MPI_STATUS_IGNORE);
    if (!is_sent) note_change(earlier->serial);
  }
  *earlier = (struct Earlier){buffer, serial, trace, request};
}
