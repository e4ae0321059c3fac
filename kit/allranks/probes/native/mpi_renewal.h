/* After a stopped cell, move each communicator's traffic to a fresh one, which no stale message or vote can reach. */
#pragma once
#include "mpi_comms.h"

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

static void copy_grid(MPI_Comm model, MPI_Comm plain, MPI_Comm *made) {
  int n;
  PMPI_Cartdim_get(model, &n);
  int dims[n + 1], periods[n + 1], place[n + 1];
  PMPI_Cart_get(model, n, dims, periods, place);
  PMPI_Cart_create(plain, n, dims, periods, 0, made);
}

static void copy_graph(MPI_Comm model, MPI_Comm plain, MPI_Comm *made) {
  int nodes, edges;
  PMPI_Graphdims_get(model, &nodes, &edges);
  int *index = malloc((nodes + edges) * sizeof(int)), *targets = index + nodes;
  PMPI_Graph_get(model, nodes, edges, index, targets);
  PMPI_Graph_create(plain, nodes, index, targets, 0, made);
  free(index);
}

static void copy_distributed_graph(MPI_Comm model, MPI_Comm plain, MPI_Comm *made) {
  int in, out, weighted;
  PMPI_Dist_graph_neighbors_count(model, &in, &out, &weighted);
  int *sources = calloc(2 * (in + out) + 1, sizeof(int)), *targets = sources + in, *weights = targets + out;
  PMPI_Dist_graph_neighbors(model, in, sources, weights, out, targets, weights + in);
  PMPI_Dist_graph_create_adjacent(plain, in, sources, weights, out, targets, weights + in, MPI_INFO_NULL, 0, made);
  free(sources);
}

/* Collective over the members. The old communicators are never freed: MPI would reuse their contexts, and with
 * them the stale messages. Files and windows need nothing, since MPI gave each a communicator of its own. */
void allranks_renew(uint64_t id) {
  Comm *comm = comm_by_id(id);
  if (!comm) return;
  /* mpi4py reduces objects on a hidden communicator, with a count of tags that the ranks may no longer share. */
  renewing = 1;
  if (comm->has_context) PMPI_Comm_delete_attr(comm->user, context_key);
  renewing = comm->has_context = 0;
  PMPI_Wait(&comm->shadow_made, MPI_STATUS_IGNORE); /* all members have begun it, or they would not know this id */
  MPI_Group world, group;
  PMPI_Comm_group(pristine, &world);
  PMPI_Group_incl(world, comm->size, comm->world, &group);
  PMPI_Comm_create_group(pristine, group, 0, &comm->shadow);
  PMPI_Group_free(&group), PMPI_Group_free(&world);
  PMPI_Comm_set_errhandler(comm->shadow, MPI_ERRORS_RETURN);
  int topology = MPI_UNDEFINED;
  if (comm->user != MPI_COMM_NULL) PMPI_Topo_test(comm->user, &topology);
  if (topology == MPI_CART) copy_grid(comm->user, comm->shadow, &comm->live);
  else if (topology == MPI_GRAPH) copy_graph(comm->user, comm->shadow, &comm->live);
  else if (topology == MPI_DIST_GRAPH) copy_distributed_graph(comm->user, comm->shadow, &comm->live);
  else PMPI_Comm_dup(comm->shadow, &comm->live);
}
