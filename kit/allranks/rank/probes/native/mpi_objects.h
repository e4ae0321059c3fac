/* What files and windows share: all members of a communicator open, use and close them together.
 *
 * Their blocking collectives take places in that communicator's sequence. Any of them may wait for all members, so a
 * correct program issues them in one order with the communicator's own.
 */
#pragma once
#include "mpi_guard.h"
#include "mpi_handles.h"

/* Calls of one `family` on one object pair with each other. Sizes and offsets may differ between ranks. */
static Collective on_object(Handle object, const char *name, const char *family, int style) {
  Collective call = SIZELESS(name, style);
  call.identity = mix_text(object.number, family);
  return call;
}

static uint64_t untraced_on_object(Handle object, const char *name) { return object.alone ? 0 : untraced(name, 0); }

static int enter_object(Handle object, const char *name, const char *family, uint64_t *serial) {
  if (object.comm) return enter(object.comm, on_object(object, name, family, ANY_MAY_LEAVE), serial);
  *serial = untraced_on_object(object, name);
  return MPI_SUCCESS;
}

#define OPENS(NAME, S, PARAMETERS, ...)                                            \
  int MPI_##NAME##S PARAMETERS {                                                   \
    uint64_t serial;                                                               \
    int code = enter_on(comm, traced(comm), SIZELESS(#NAME, AWAITS_ALL), &serial); \
    if (!code) code = HIDDEN(PMPI_##NAME##S(__VA_ARGS__));                         \
    if (!code) remember((uintptr_t)*made, made_on(comm));                          \
    return leave(serial, code);                                                    \
  }

#define USES(NAME, S, FAMILY, PARAMETERS, ...)                                        \
  int MPI_##NAME##S PARAMETERS {                                                      \
    uint64_t serial;                                                                  \
    int code = enter_object(look_up((uintptr_t)object, KEEP), #NAME, FAMILY, &serial); \
    return leave(serial, code ? code : HIDDEN(PMPI_##NAME##S(__VA_ARGS__)));          \
  }

/* For calls that are not collective, but may wait for another rank. */
#define WAITS_ON(NAME, S, PARAMETERS, ...)                                          \
  int MPI_##NAME##S PARAMETERS {                                                    \
    uint64_t serial = untraced_on_object(look_up((uintptr_t)object, KEEP), #NAME);  \
    int code = HIDDEN(PMPI_##NAME##S(__VA_ARGS__));                                 \
    conclude(serial, code);                                                         \
    return code;                                                                    \
  }

#define CLOSES(NAME, TYPE)                                                 \
  int MPI_##NAME(TYPE *object) {                                           \
    uintptr_t key = (uintptr_t)*object;                                    \
    uint64_t serial;                                                       \
    int code = enter_object(look_up(key, KEEP), #NAME, #NAME, &serial);    \
    if (code) return leave(serial, code);                                  \
    Handle handle = look_up(key, REMOVE); /* before MPI can reuse the key */ \
    code = HIDDEN(PMPI_##NAME(object));                                    \
    if ((uintptr_t)*object != key) dispose(handle);                        \
    else if (handle.known) remember(key, handle);                          \
    return leave(serial, code);                                            \
  }
