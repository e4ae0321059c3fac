/* Trampolines around mpi4jax's own handlers, which tell the shim the source line of a call inside a program. */
#pragma once
#include "mpi_calls.h"
#include "xla/ffi/api/c_api.h"

static XLA_FFI_Handler *handlers[3 * 12]; /* for each platform, one for each operation */

/* Called before and after each call in a program. It is set only on a rank that is to be late. */
typedef void Observer(uint64_t site, int has_ended);
static Observer *observer;

void allranks_observe(Observer *function) { observer = function; }

/* probes/mpi/mpi_private.py adds the site as an attribute whose name sorts last, and the handler must not see it. */
static XLA_FFI_Error *trampoline(int index, XLA_FFI_CallFrame *frame) {
  int query = frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata;
  if (query || frame->stage != XLA_FFI_ExecutionStage_EXECUTE) return handlers[index](frame);
  XLA_FFI_CallFrame own = *frame;
  uint64_t site = *(uint64_t *)((XLA_FFI_Scalar *)own.attrs.attrs[--own.attrs.size])->value;
  if (observer) observer(site, 0);
  __typeof__(context) outside = context;
  context.site = site;
  context.flags = IN_PROGRAM;
  context.error = 0;
  context.looking = NULL; /* the program was launched before, or was permitted as a whole */
  XLA_FFI_Error *error = handlers[index](&own);
  frame->future = own.future;
  int code = context.error, length;
  context = outside;
  if (observer && !error && !code) observer(site, 1);
  if (error || !code) return error;
  char message[MPI_MAX_ERROR_STRING];
  PMPI_Error_string(code, message, &length);
  XLA_FFI_Error_Create_Args arguments = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, message, XLA_FFI_Error_Code_ABORTED};
  return frame->api->XLA_FFI_Error_Create(&arguments);
}

#define EACH(DO)                                                                      \
  DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7) DO(8) DO(9) DO(10) DO(11)           \
  DO(12) DO(13) DO(14) DO(15) DO(16) DO(17) DO(18) DO(19) DO(20) DO(21) DO(22) DO(23) \
  DO(24) DO(25) DO(26) DO(27) DO(28) DO(29) DO(30) DO(31) DO(32) DO(33) DO(34) DO(35)
#define DEFINE(N) static XLA_FFI_Error *trampoline_##N(XLA_FFI_CallFrame *frame) { return trampoline(N, frame); }
#define LIST(N) trampoline_##N,
EACH(DEFINE)

void *allranks_wrap(int index, XLA_FFI_Handler *handler) {
  static XLA_FFI_Handler *trampolines[] = {EACH(LIST)};
  handlers[index] = handler;
  return trampolines[index];
}
