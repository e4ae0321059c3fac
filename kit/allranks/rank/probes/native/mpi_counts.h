/* The counts of Gatherv, Scatterv, Allgatherv and Alltoallv: what one rank sends to another, that one must expect.
 *
 * A rank adds a hash of each part that it sends, and subtracts one of each part that it expects. So the members'
 * balances add up to 0 if all parts agree, and a record needs one number, however many members there are. */
#pragma once
#include "mpi_calls.h"

typedef struct {
  MPI_Datatype type;
  const void *counts; /* one for each member; or NULL, and then: */
  int64_t count;
  int peer; /* the only one that has a part, or ANY, or NOBODY */
} Parts;

typedef struct {
  Parts sent, expected;
  size_t width;    /* of each of the `counts` */
  int is_in_place; /* a rank's part for itself is already where it belongs */
} Counts;

#define PER_MEMBER(COUNTS, TYPE) ((Parts){TYPE, COUNTS})
#define ONE_PART(COUNT, TYPE, PEER) ((Parts){TYPE, NULL, COUNT, PEER})
#define NO_PARTS ONE_PART(0, NO_TYPE, NOBODY)

static int64_t count_at(const void *counts, size_t width, int member) {
  return width == sizeof(int) ? ((int *)counts)[member] : ((int64_t *)counts)[member];
}

static int64_t bytes_of(Comm *comm, const Counts *counts, const Parts *parts, int member) {
  int64_t count = parts->counts                                  ? count_at(parts->counts, counts->width, member)
                  : parts->peer == ANY || parts->peer == member ? parts->count
                                                                : 0;
  if (!count || parts->type == NO_TYPE || (counts->is_in_place && member == comm->rank)) return 0;
  MPI_Count size = 0;
  PMPI_Type_size_x(parts->type, &size);
  return count * size;
}

static uint32_t hash_part(int source, int target, int64_t bytes) {
  return bytes ? mix(mix(mix(1, source), target), bytes) >> 20 : 0;
}

static uint32_t balance_of(Comm *comm, const Counts *counts) {
  uint32_t balance = 0;
  for (int member = 0; member < comm->size; member++) {
    balance += hash_part(comm->rank, member, bytes_of(comm, counts, &counts->sent, member));
    balance -= hash_part(member, comm->rank, bytes_of(comm, counts, &counts->expected, member));
  }
  return balance;
}

static void print_parts(FILE *out, const char *key, Comm *comm, const Counts *counts, const Parts *parts) {
  const char *separator = "";
  fprintf(out, ",\"%s\":{", key);
  for (int member = 0; member < comm->size; member++) {
    long long bytes = bytes_of(comm, counts, parts, member);
    if (bytes) fprintf(out, "%s\"%d\":%lld", separator, comm->world[member], bytes), separator = ",";
  }
  fprintf(out, "},\"%s_type\":\"%s\"", key, *separator ? element_of(parts->type).name : "");
}

/* The counts themselves go into the tables. They may change with every call, so unless `needed` there is a budget. */
static void write_counts(Comm *comm, const Counts *counts, int32_t balance, int needed) {
  static int64_t spent;
  uint64_t id = mix(mix(comm->id, 0), (uint32_t)balance), *known = slot_for_written(id);
  int ranks;
  PMPI_Comm_size(MPI_COMM_WORLD, &ranks);
  if (*known == id || !(needed || spent + comm->size <= (1 << 21) / (ranks + 30))) return;
  spent += comm->size, *known = id;
  char *parts = NULL;
  size_t length;
  FILE *out = open_memstream(&parts, &length);
  if (!out) return;
  print_parts(out, "sent", comm, counts, &counts->sent);
  print_parts(out, "expected", comm, counts, &counts->expected);
  if (!fclose(out))
    write_entry("{\"entry\":\"counts\",\"group\":%llu,\"rank\":%d,\"balance\":%d%s}\n", (unsigned long long)comm->id,
                comm->world[comm->rank], balance, parts);
  free(parts);
}
