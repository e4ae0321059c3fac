/* Turn MPI's handles into names and ids that are equal on all ranks, and write them to the trace's tables. */
#pragma once
#include <ctype.h>
#include <mpi.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "mixing.h"
#include "mpi_optional.h"
#include "ring.h"

#define NO_TYPE MPI_DATATYPE_NULL
#define NO_OP MPI_OP_NULL
#define UNWRAP(...) __VA_ARGS__

static int tables = -1;
static unsigned trace; /* counts the traces written: an engine may be attached to again */
static uint64_t written[4096]; /* the ids of operations and counts that the tables hold */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* for all lists of the shim */

static void write_entry(const char *format, ...) {
  char *line;
  va_list arguments;
  va_start(arguments, format);
  int length = vasprintf(&line, format, arguments);
  va_end(arguments);
  if (length < 0) return;
  ssize_t ignored = write(tables, line, length);
  (void)ignored;
  free(line);
}

/* File_write_all is File.Write_all, as in mpi4py. */
static void spell(const char *name, char *spelled, size_t room) {
  snprintf(spelled, room, "%s", name);
  if (strncmp(name, "File_", 5) && strncmp(name, "Win_", 4)) return;
  char *separator = strchr(spelled, '_');
  separator[0] = '.';
  separator[1] = toupper(separator[1]);
}

/* The slot that holds an id, or else one for it. Two ids that took turns in one slot would be written at every call. */
static uint64_t *slot_for_written(uint64_t id) {
  enum { SLOTS = sizeof written / sizeof *written, ATTEMPTS = 4 };
  for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
    uint64_t *slot = &written[((id >> 1) + attempt) % SLOTS];
    if (*slot == id || !*slot) return slot;
  }
  return &written[((id >> 1) + (id >> 32) % ATTEMPTS) % SLOTS];
}

static uint64_t operation_id(const char *name, const char *dtype, const char *reduction) {
  uint64_t id = mix_text(mix_text(mix_text(1, name), dtype), reduction), *known = slot_for_written(id);
  if (*known != id) {
    char spelled[64];
    spell(name, spelled, sizeof spelled);
    write_entry("{\"entry\":\"operation\",\"id\":%llu,\"name\":\"%s\",\"dtype\":\"%s\",\"reduction\":\"%s\"}\n",
                (unsigned long long)id, spelled, dtype, reduction);
    *known = id;
  }
  return id;
}

static const char *reduction_name(MPI_Op op) {
#define NAMED(NAME) if (op == MPI_##NAME) return #NAME;
  NAMED(SUM) NAMED(MAX) NAMED(MIN) NAMED(PROD) NAMED(LAND) NAMED(LOR) NAMED(LXOR)
  NAMED(BAND) NAMED(BOR) NAMED(BXOR) NAMED(MAXLOC) NAMED(MINLOC)
  return op == NO_OP ? "" : "custom";
}

/* MPI compares the basic elements of datatypes, not their layout. Bytes and mixed types match anything. */
typedef struct {
  char name[12];
  uint32_t hash;
  int size;
} Element;

static const Element BYTES = {"bytes", 0, 1};

static Element named_element(MPI_Datatype type) {
  char name[MPI_MAX_OBJECT_NAME];
  int length;
  Element element = BYTES;
  PMPI_Type_get_name(type, name, &length);
#define HAS(WORD) (strstr(name, WORD) != NULL)
  if (HAS("BYTE") || HAS("PACKED") || HAS("MPI_2") || (HAS("_INT") && !HAS("MPI_INT") && !HAS("LONG_LONG")))
    return BYTES;
  const char *family = HAS("COMPLEX")                                  ? "c"
                       : HAS("FLOAT") || HAS("DOUBLE") || HAS("REAL") ? "f"
                       : HAS("BOOL") || HAS("LOGICAL")                ? "b"
                       : HAS("UNSIGNED") || HAS("UINT")               ? "u"
                                                                      : "s";
  PMPI_Type_size(type, &element.size);
  if (element.size < 1) return BYTES;
  snprintf(element.name, sizeof element.name, "%s%d", family, 8 * element.size);
  element.hash = (uint32_t)mix_text(1, element.name);
  return element;
}

/* A coarser hash, of how the bits are read: a sign makes no difference, and a complex number is two reals.
 * It is 0 for any type of bytes, since mpi4py sends Python's as unsigned characters. */
static uint32_t reading_of(Element element) {
  char family = element.name[0];
  if (!element.hash || element.size == 1) return 0;
  int width = family == 'c' ? element.size / 2 : element.size;
  return 2 * width + (family == 'f' || family == 'c');
}

/* How a datatype was made: its combiner, and the numbers of that combiner's arguments. */
#if HAS_Type_get_contents_c
typedef struct { MPI_Count integers, addresses, counts, parts; int combiner; } Envelope;
#else
typedef struct { int integers, addresses, counts, parts, combiner; } Envelope;
#endif

static Envelope envelope_of(MPI_Datatype type) {
  Envelope made = {0};
#if HAS_Type_get_contents_c
  PMPI_Type_get_envelope_c(type, &made.integers, &made.addresses, &made.counts, &made.parts, &made.combiner);
#else
  PMPI_Type_get_envelope(type, &made.integers, &made.addresses, &made.parts, &made.combiner);
#endif
  return made;
}

static int is_derived(MPI_Datatype type) { return type != NO_TYPE && envelope_of(type).combiner != MPI_COMBINER_NAMED; }

static Element element_of(MPI_Datatype type) {
  static __thread struct Named {
    MPI_Datatype type;
    Element element;
  } known[32];
  struct Named *named = &known[(mix(1, (uintptr_t)type) >> 1) % 32];
  if (named->element.size && named->type == type) return named->element;
  Envelope made = envelope_of(type);
  if (made.combiner == MPI_COMBINER_NAMED) return named->type = type, named->element = named_element(type);
  int64_t integers = made.integers, addresses = made.addresses, counts = made.counts, parts = made.parts;
  MPI_Datatype *inner = malloc((parts + 1) * sizeof *inner);
  int64_t *unused = malloc((integers + addresses + counts + 1) * sizeof *unused);
#if HAS_Type_get_contents_c
  PMPI_Type_get_contents_c(type, integers, addresses, counts, parts, (int *)unused, (MPI_Aint *)unused + integers,
                           (MPI_Count *)unused + integers + addresses, inner);
#else
  PMPI_Type_get_contents(type, integers, addresses, parts, (int *)unused, (MPI_Aint *)unused + integers, inner);
#endif
  Element element = BYTES;
  for (int i = 0; i < parts; i++) {
    Element part = element_of(inner[i]);
    element = i == 0 || part.hash == element.hash ? part : BYTES;
    if (is_derived(inner[i])) PMPI_Type_free(&inner[i]);
  }
  free(inner), free(unused);
  return element;
}
