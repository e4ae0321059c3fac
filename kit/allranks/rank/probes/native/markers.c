/* The two XLA FFI handlers that probes/hlo/markers.py puts around each collective.
 *
 * Arguments: the data, then the device's position (enter) or the record's serial (leave).
 * Results: a copy of the data, then the record's serial.
 */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "ring.h"
#include "xla/ffi/api/c_api.h"

enum { OPERATION, SITE, SIZES }; /* XLA sorts attributes by name */
enum { BUCKETS = 4096 };

/* How often one device has reached one instruction in its latest launch. */
typedef struct Counter {
  struct Counter *next;
  uint64_t operation, site, visits;
  int64_t launch;
  int32_t device;
} Counter;

static Ring *volatile ring;
static Counter *counters[BUCKETS];
static pthread_mutex_t counters_lock = PTHREAD_MUTEX_INITIALIZER;

void allranks_mark_into(Ring *target) { ring = target; }

/* A program that is compiled again numbers its launches from the start, so an old count could pass for its own. */
void allranks_forget(uint64_t operation, uint64_t site) {
  pthread_mutex_lock(&counters_lock);
  for (Counter *counter = counters[(operation ^ site) % BUCKETS]; counter; counter = counter->next)
    if (counter->operation == operation && counter->site == site) counter->visits = 0;
  pthread_mutex_unlock(&counters_lock);
}

static uint64_t next_iteration(const Record *mark, int64_t launch) {
  pthread_mutex_lock(&counters_lock);
  Counter **link = &counters[(mark->operation ^ mark->site) % BUCKETS], *counter;
  while ((counter = *link) &&
         !(counter->operation == mark->operation && counter->site == mark->site && counter->device == mark->device))
    link = &counter->next;
  if (!counter && (counter = *link = malloc(sizeof *counter)))
    *counter = (Counter){.operation = mark->operation, .site = mark->site, .device = mark->device};
  uint64_t iteration = 1;
  if (counter) {
    iteration = counter->visits = counter->launch == launch ? counter->visits + 1 : 1;
    counter->launch = launch;
  }
  pthread_mutex_unlock(&counters_lock);
  return iteration;
}

/* XLA calls a handler once, without arguments, to learn the version of its headers. */
static int answered_query(XLA_FFI_CallFrame *frame) {
  if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata) return 0;
  XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
  metadata->api_version.major_version = XLA_FFI_API_MAJOR;
  metadata->api_version.minor_version = XLA_FFI_API_MINOR;
  metadata->traits = 0;
  return 1;
}

static void *data(void *buffer) { return ((XLA_FFI_Buffer *)buffer)->data; }

static uint64_t id(XLA_FFI_CallFrame *frame, int attribute) {
  return *(uint64_t *)((XLA_FFI_Scalar *)frame->attrs.attrs[attribute])->value;
}

/* Returns the index of the argument and of the result that follow the data. */
static size_t pass_on(XLA_FFI_CallFrame *frame) {
  const XLA_FFI_Array *sizes = frame->attrs.attrs[SIZES];
  for (size_t i = 0; i < sizes->size; i++) {
    int64_t size = ((const int64_t *)sizes->data)[i];
    if (size) memcpy(data(frame->rets.rets[i]), data(frame->args.args[i]), size);
  }
  return sizes->size;
}

XLA_FFI_Error *allranks_enter(XLA_FFI_CallFrame *frame) {
  if (answered_query(frame)) return 0;
  XLA_FFI_RunId_Get_Args launch = {.struct_size = XLA_FFI_RunId_Get_Args_STRUCT_SIZE, .ctx = frame->ctx};
  XLA_FFI_Error *error = frame->api->XLA_FFI_RunId_Get(&launch);
  if (error) return error;
  size_t last = pass_on(frame);
  Record mark = {
      .kind = MARK,
      .state = ENTERED,
      .operation = id(frame, OPERATION),
      .site = id(frame, SITE),
      .device = *(int32_t *)data(frame->args.args[last]),
      .peer = NOBODY,
  };
  mark.seq = next_iteration(&mark, launch.run_id);
  Ring *target = ring;
  *(uint64_t *)data(frame->rets.rets[last]) = target ? ring_append(target, mark) : 0;
  return 0;
}

XLA_FFI_Error *allranks_leave(XLA_FFI_CallFrame *frame) {
  if (answered_query(frame)) return 0;
  size_t last = pass_on(frame);
  uint64_t serial = *(uint64_t *)data(frame->rets.rets[last]) = *(uint64_t *)data(frame->args.args[last]);
  Ring *target = ring;
  if (target) ring_advance(target, serial, DONE);
  return 0;
}
