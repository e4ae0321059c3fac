/* After a stopped cell, see to it that no stale vote or message reaches a later one. */
#pragma once
#include "mpi_guard.h"
#include "mpi_status.h"

int allranks_communicators(uint64_t *ids, int room) {
  int count = 0;
  for (Comm *comm = comms; comm && count < room; comm = comm->next) {
    prepare(comm, comm->cell);
    ids[count++] = comm->id;
  }
  return count;
}

intptr_t allranks_handle(uint64_t id) { return (intptr_t)comm_by_id(id)->user; }

/* Each of these gives the ranks of `plain` the topology of `model`, in the same order. */

static int copy_grid(MPI_Comm model, MPI_Comm plain, MPI_Comm *made) {
  int n;
  PMPI_Cartdim_get(model, &n);
  int dims[n + 1], periods[n + 1], place[n + 1];
  PMPI_Cart_get(model, n, dims, periods, place);
  return PMPI_Cart_create(plain, n, dims, periods, 0, made);
}

static int copy_graph(MPI_Comm model, MPI_Comm plain, MPI_Comm *made) {
  int nodes, edges;
  PMPI_Graphdims_get(model, &nodes, &edges);
  int *index = malloc((nodes + edges) * sizeof(int)), *targets = index + nodes;
  PMPI_Graph_get(model, nodes, edges, index, targets);
  int code = PMPI_Graph_create(plain, nodes, index, targets, 0, made);
  free(index);
  return code;
}

static int copy_distributed_graph(MPI_Comm model, MPI_Comm plain, MPI_Comm *made) {
  int in, out, weighted;
  PMPI_Dist_graph_neighbors_count(model, &in, &out, &weighted);
  int *sources = calloc(2 * (in + out) + 1, sizeof(int)), *targets = sources + in, *weights = targets + out;
  PMPI_Dist_graph_neighbors(model, in, sources, weights, out, targets, weights + in);
  int code =
      PMPI_Dist_graph_create_adjacent(plain, in, sources, weights, out, targets, weights + in, MPI_INFO_NULL, 0, made);
  free(sources);
  return code;
}

static int copy_topology(MPI_Comm model, MPI_Comm plain, MPI_Comm *made) {
  int topology = MPI_UNDEFINED;
  if (model != MPI_COMM_NULL) PMPI_Topo_test(model, &topology);
  if (topology == MPI_CART) return copy_grid(model, plain, made);
  if (topology == MPI_GRAPH) return copy_graph(model, plain, made);
  if (topology == MPI_DIST_GRAPH) return copy_distributed_graph(model, plain, made);
  return PMPI_Comm_dup(plain, made);
}

/* A new communicator of the same members, on which nothing hangs. */
static int gather_members(Comm *comm, MPI_Comm *made) {
  MPI_Group world, group;
  PMPI_Comm_group(pristine, &world);
  PMPI_Group_incl(world, comm->size, comm->world, &group);
  int code = PMPI_Comm_create_group(pristine, group, 0, made);
  PMPI_Group_free(&group), PMPI_Group_free(&world);
  if (!code) PMPI_Comm_set_errhandler(*made, MPI_ERRORS_RETURN);
  return code;
}

/* A vote cannot be withdrawn. But the members that have not cast it can, which uses up no communicator. */
static int answer_votes(Comm *comm, MPI_Comm members) {
  int64_t most;
  PMPI_Allreduce(&comm->votes, &most, 1, MPI_INT64_T, MPI_MAX, members);
  for (; comm->votes < most; comm->votes++) {
    Vote vote = {0};
    PMPI_Iallreduce(MPI_IN_PLACE, &vote.ballot, 1, ballot_type, ballot_op, comm->shadow, &vote.request);
    PMPI_Wait(&vote.request, MPI_STATUS_IGNORE);
  }
  PMPI_Barrier(members); /* the others' votes move on only while they are inside MPI */
  return PMPI_Comm_free(&members);
}

/* Files and windows need nothing, since MPI gave each a communicator of its own. */
static int renew_traffic(Comm *comm, MPI_Comm members) {
  MPI_Comm made;
  int code = copy_topology(comm->user, members, &made);
  if (code) return code;
  comm->live = made, comm->shadow = members, comm->votes = 0;
  withdraw_receives(comm->id);
  /* mpi4py reduces objects on a hidden communicator, with a count of tags that the ranks may no longer share. */
  renewing = 1;
  if (comm->has_context) PMPI_Comm_delete_attr(comm->user, context_key);
  renewing = comm->has_context = 0;
  return code;
}

/* Collective over the members. The old communicators are never freed: MPI would reuse their contexts, and with
 * them the stale messages. Returns MPI's error, as when it has no more. */
int allranks_renew(uint64_t id, int with_traffic) {
  Comm *comm = comm_by_id(id);
  if (!comm) return MPI_SUCCESS;
  PMPI_Wait(&comm->shadow_made, MPI_STATUS_IGNORE); /* all members have begun it, or they would not know this id */
  MPI_Comm members;
  int code = gather_members(comm, &members);
  if (code) return code;
  return with_traffic ? renew_traffic(comm, members) : answer_votes(comm, members);
}
