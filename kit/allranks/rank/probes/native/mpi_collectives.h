/* Collectives that move data, each in its blocking, non-blocking and persistent form. */
#pragma once
#include "mpi_persistent.h"

/* CALL is a `Collective` without its name, and CHECK a statement that compares its two sides.
 * The lists of parameters and arguments end with a comma. */
#define BLOCKING_FORM(NAME, S, CALL, CHECK, PARAMETERS, ...)                                       \
  int MPI_##NAME##S(UNWRAP PARAMETERS MPI_Comm handle) {                                           \
    Comm *comm = traced(handle);                                                                   \
    Collective call = {#NAME, UNWRAP CALL};                                                        \
    if (comm) { UNWRAP CHECK; }                                                                    \
    uint64_t serial;                                                                               \
    int code = enter_on(handle, comm, call, &serial);                                              \
    return leave(serial, code ? code : PMPI_##NAME##S(__VA_ARGS__ comm ? comm->live : live(handle))); \
  }

#define NONBLOCKING_FORM(NAME, S, CALL, CHECK, PARAMETERS, ...)                                    \
  int MPI_##NAME##S(UNWRAP PARAMETERS MPI_Comm handle, MPI_Request *request) {                     \
    Comm *comm = traced(handle);                                                                   \
    Collective call = {#NAME, UNWRAP CALL};                                                        \
    call.style = NONBLOCKING;                                                                      \
    if (comm) { UNWRAP CHECK; }                                                                    \
    uint64_t serial;                                                                               \
    int code = enter(comm, call, &serial);                                                         \
    return track(serial, code ? code : PMPI_##NAME##S(__VA_ARGS__ live(handle), request), request); \
  }

#define PERSISTENT_FORM(NAME, S, CALL, CHECK, PARAMETERS, ...)                                         \
  int MPI_##NAME##_init##S(UNWRAP PARAMETERS MPI_Comm handle, MPI_Info info, MPI_Request *request) {   \
    Comm *comm = comm_of(handle);                                                                      \
    Collective call = {#NAME "_init", UNWRAP CALL};                                                    \
    call.style = ANY_MAY_LEAVE;                                                                        \
    if (comm) { UNWRAP CHECK; }                                                                        \
    uint64_t serial;                                                                                   \
    int code = enter_on(handle, comm, call, &serial);                                                  \
    if (!code) code = PMPI_##NAME##_init##S(__VA_ARGS__ live(handle), info, request);                  \
    if (!code) keep_collective(*request, handle, "persistent " #NAME, call);                           \
    return leave(serial, code);                                                                        \
  }

#define FORMS(NAME, I_NAME, S, CALL, CHECK, PARAMETERS, ...)                           \
  IF_HAS(NAME##S)(BLOCKING_FORM(NAME, S, CALL, CHECK, PARAMETERS, __VA_ARGS__))        \
  IF_HAS(I_NAME##S)(NONBLOCKING_FORM(I_NAME, S, CALL, CHECK, PARAMETERS, __VA_ARGS__)) \
  IF_HAS(NAME##_init##S)(PERSISTENT_FORM(NAME, S, CALL, CHECK, PARAMETERS, __VA_ARGS__))

#define AT_ROOT(A, B) (comm && comm->rank == root ? A : B)
#define ANY_SIZES(STYLE) (STYLE, -1, NO_TYPE, "", NOBODY)

static int64_t sum_of(const void *counts, size_t width, int length) {
  int64_t sum = 0;
  for (int i = 0; i < length; i++) sum += count_at(counts, width, i);
  return sum;
}

static int64_t total(Comm *comm, const void *counts, size_t width) { return comm ? sum_of(counts, width, comm->size) : 0; }

typedef struct { int sources, targets; } Neighbours;

static Neighbours neighbours_of(MPI_Comm handle, int rank) {
  int topology = MPI_UNDEFINED, in = 0, out = 0, weighted;
  PMPI_Topo_test(handle, &topology);
  if (topology == MPI_CART) PMPI_Cartdim_get(handle, &in), out = in *= 2;
  if (topology == MPI_GRAPH) PMPI_Graph_neighbors_count(handle, rank, &in), out = in;
  if (topology == MPI_DIST_GRAPH) PMPI_Dist_graph_neighbors_count(handle, &in, &out, &weighted);
  return (Neighbours){in, out};
}

/* What the collectives with a count for each member send and expect. Only the root's own arguments may be read. */
#define COUNTS(N, SENT, EXPECTED, IS_IN_PLACE) .counts = &(Counts){SENT, EXPECTED, sizeof(N), IS_IN_PLACE}
#define GATHERED(N)                                                                                  \
  COUNTS(N, ONE_PART(n, from, root), AT_ROOT(PER_MEMBER(ms, to), NO_PARTS), AT_ROOT(in == MPI_IN_PLACE, 0))
#define SCATTERED(N)                                                                                 \
  COUNTS(N, AT_ROOT(PER_MEMBER(ns, from), NO_PARTS), ONE_PART(m, to, root), AT_ROOT(out == MPI_IN_PLACE, 0))
#define GATHERED_BY_ALL(N)                                                                           \
  COUNTS(N, in == MPI_IN_PLACE ? ONE_PART(comm ? ms[comm->rank] : 0, to, ANY) : ONE_PART(n, from, ANY), PER_MEMBER(ms, to), 0)
#define EXCHANGED(N) COUNTS(N, in == MPI_IN_PLACE ? PER_MEMBER(ms, to) : PER_MEMBER(ns, from), PER_MEMBER(ms, to), 0)
/* A rank sends one type to all. So those that get a part from the first member must agree on theirs. */
#define AS_FROM_FIRST(TYPE) (comm && ms[0] ? TYPE : NO_TYPE)

/* The checks. A side that is in place has no valid count or type. */
#define UNCHECKED ()
#define OWN_PART(IS_SENT, N, M) (if (IS_SENT) check_own_part(call.name, N, from, M, to))
#define ROOTS_PART(BUFFER, N, M) OWN_PART(comm->rank == root && BUFFER != MPI_IN_PLACE, N, M)
/* A rank that sends nothing to itself may receive another type than it sends, as long as not all do so. */
#define TO_OTHERS(IS_SENT) (if (IS_SENT) check_types(call.name, from, to, comm->id))
#define TO_ANYONE(N)                                                                            \
  (if (in != MPI_IN_PLACE && total(comm, ns, sizeof(N)) > 0 && total(comm, ms, sizeof(N)) > 0) \
       check_types(call.name, from, to, ns[comm->rank] ? 0 : comm->id))
#define FROM_NEIGHBOURS(N) (sum_of(ms, sizeof(N), neighbours_of(handle, comm->rank).sources) > 0)
#define TO_NEIGHBOURS(N) (sum_of(ns, sizeof(N), neighbours_of(handle, comm->rank).targets) > 0)

/* One macro for each list of parameters that several collectives share. */
#define REDUCING(NAME, I_NAME, S, N, STYLE)                                       \
  FORMS(NAME, I_NAME, S, (STYLE, n, type, reduction_name(op), NOBODY), UNCHECKED, \
        (const void *in, void *out, N n, MPI_Datatype type, MPI_Op op, ), in, out, n, type, op, )
#define ROOTED(NAME, I_NAME, S, N, STYLE, COUNT, TYPE, ROOTS_BUFFER)                             \
  FORMS(NAME, I_NAME, S, (STYLE, COUNT, TYPE, "", root), ROOTS_PART(ROOTS_BUFFER, n, m),         \
        (const void *in, N n, MPI_Datatype from, void *out, N m, MPI_Datatype to, int root, ),   \
        in, n, from, out, m, to, root, )
#define EVEN(NAME, I_NAME, S, N, CALL, CHECK)                                                                      \
  FORMS(NAME, I_NAME, S, CALL, CHECK, (const void *in, N n, MPI_Datatype from, void *out, N m, MPI_Datatype to, ), \
        in, n, from, out, m, to, )
#define UNEVEN_GATHER(NAME, I_NAME, S, N, D, CALL, CHECK)                                                 \
  FORMS(NAME, I_NAME, S, CALL, CHECK,                                                                     \
        (const void *in, N n, MPI_Datatype from, void *out, const N ms[], const D at[], MPI_Datatype to, ), \
        in, n, from, out, ms, at, to, )
#define UNEVEN_EXCHANGE(NAME, I_NAME, S, N, D, TYPES, CALL, CHECK)                                        \
  FORMS(NAME, I_NAME, S, CALL, CHECK,                                                                     \
        (const void *in, const N ns[], const D at[], TYPES from, void *out, const N ms[], const D into[], \
         TYPES to, ), in, ns, at, from, out, ms, into, to, )

#define COLLECTIVES(S, N, D)                                                                                    \
  REDUCING(Allreduce, Iallreduce, S, N, AWAITS_ALL)                                                             \
  REDUCING(Scan, Iscan, S, N, ANY_MAY_LEAVE)                                                                    \
  REDUCING(Exscan, Iexscan, S, N, ANY_MAY_LEAVE)                                                                \
  REDUCING(Reduce_scatter_block, Ireduce_scatter_block, S, N, AWAITS_ALL)                                       \
  ROOTED(Gather, Igather, S, N, OTHERS_MAY_LEAVE, AT_ROOT(m, n), AT_ROOT(to, from), in)                         \
  ROOTED(Scatter, Iscatter, S, N, ROOT_MAY_LEAVE, AT_ROOT(n, m), AT_ROOT(from, to), out)                        \
  EVEN(Allgather, Iallgather, S, N, (AWAITS_ALL, m, to, "", NOBODY), OWN_PART(in != MPI_IN_PLACE, n, m))        \
  EVEN(Alltoall, Ialltoall, S, N, (AWAITS_ALL, m, to, "", NOBODY), OWN_PART(in != MPI_IN_PLACE, n, m))          \
  UNEVEN_GATHER(Allgatherv, Iallgatherv, S, N, D,                                                               \
                (AWAITS_ALL, total(comm, ms, sizeof(N)), to, "", NOBODY, GATHERED_BY_ALL(N)),                   \
                OWN_PART(in != MPI_IN_PLACE, n, ms[comm->rank]))                                                \
  UNEVEN_EXCHANGE(Alltoallv, Ialltoallv, S, N, D, MPI_Datatype,                                                 \
                  (ANY_MAY_LEAVE, OWN_COUNT(total(comm, ms, sizeof(N))), AS_FROM_FIRST(to), "", NOBODY,         \
                   EXCHANGED(N)), TO_ANYONE(N))                                                                 \
  UNEVEN_EXCHANGE(Alltoallw, Ialltoallw, S, N, D, const MPI_Datatype *, ANY_SIZES(ANY_MAY_LEAVE), UNCHECKED)    \
  FORMS(Bcast, Ibcast, S, (ROOT_MAY_LEAVE, n, type, "", root), UNCHECKED,                                       \
        (void *data, N n, MPI_Datatype type, int root, ), data, n, type, root, )                                \
  FORMS(Reduce, Ireduce, S, (OTHERS_MAY_LEAVE, n, type, reduction_name(op), root), UNCHECKED,                   \
        (const void *in, void *out, N n, MPI_Datatype type, MPI_Op op, int root, ), in, out, n, type, op, root, ) \
  FORMS(Reduce_scatter, Ireduce_scatter, S,                                                                     \
        (AWAITS_ALL, total(comm, ns, sizeof(N)), type, reduction_name(op), NOBODY), UNCHECKED,                  \
        (const void *in, void *out, const N ns[], MPI_Datatype type, MPI_Op op, ), in, out, ns, type, op, )     \
  FORMS(Gatherv, Igatherv, S,                                                                                   \
        (OTHERS_MAY_LEAVE, OWN_COUNT(AT_ROOT(total(comm, ms, sizeof(N)), n)), AT_ROOT(to, from), "", root,      \
         GATHERED(N)), ROOTS_PART(in, n, ms[root]),                                                             \
        (const void *in, N n, MPI_Datatype from, void *out, const N ms[], const D at[], MPI_Datatype to, int root, ), \
        in, n, from, out, ms, at, to, root, )                                                                   \
  FORMS(Scatterv, Iscatterv, S,                                                                                 \
        (ROOT_MAY_LEAVE, OWN_COUNT(AT_ROOT(total(comm, ns, sizeof(N)), m)), AT_ROOT(from, to), "", root,        \
         SCATTERED(N)), ROOTS_PART(out, ns[root], m),                                                           \
        (const void *in, const N ns[], const D at[], MPI_Datatype from, void *out, N m, MPI_Datatype to, int root, ), \
        in, ns, at, from, out, m, to, root, )

/* Only neighbours must agree on sizes, and only they wait for each other. */
#define NEIGHBOUR_COLLECTIVES(S, N, D)                                                                            \
  EVEN(Neighbor_allgather, Ineighbor_allgather, S, N, ANY_SIZES(ANY_MAY_LEAVE), TO_OTHERS(n > 0 && m > 0))        \
  EVEN(Neighbor_alltoall, Ineighbor_alltoall, S, N, ANY_SIZES(ANY_MAY_LEAVE), TO_OTHERS(n > 0 && m > 0))          \
  UNEVEN_GATHER(Neighbor_allgatherv, Ineighbor_allgatherv, S, N, D, ANY_SIZES(ANY_MAY_LEAVE),                     \
                TO_OTHERS(n > 0 && FROM_NEIGHBOURS(N)))                                                           \
  UNEVEN_EXCHANGE(Neighbor_alltoallv, Ineighbor_alltoallv, S, N, D, MPI_Datatype, ANY_SIZES(ANY_MAY_LEAVE),       \
                  TO_OTHERS(TO_NEIGHBOURS(N) && FROM_NEIGHBOURS(N)))                                              \
  UNEVEN_EXCHANGE(Neighbor_alltoallw, Ineighbor_alltoallw, S, N, MPI_Aint, const MPI_Datatype *,                  \
                  ANY_SIZES(ANY_MAY_LEAVE), UNCHECKED)

FORMS(Barrier, Ibarrier, , ANY_SIZES(AWAITS_ALL), UNCHECKED, (), )
COLLECTIVES(, int, int)
NEIGHBOUR_COLLECTIVES(, int, int)
COLLECTIVES(_c, MPI_Count, MPI_Aint)
NEIGHBOUR_COLLECTIVES(_c, MPI_Count, MPI_Aint)
