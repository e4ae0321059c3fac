/* Calls that make and free communicators. */
#pragma once
#include "mpi_guard.h"
#include "mpi_requests.h"

/* mpi4py keeps a hidden communicator for pickled reductions: it sets an attribute, and then makes a copy to put there.
 * Its locks are attributes too, so only that copy tells which key is the right one. */
static __thread int latest_key;

int MPI_Comm_set_attr(MPI_Comm handle, int key, void *value) {
  latest_key = key;
  return PMPI_Comm_set_attr(handle, key, value);
}

static void notice_context(MPI_Comm handle) {
  Comm *comm = context.depth == INNER ? comm_of(handle) : NULL;
  if (comm) comm->has_context = 1, context_key = latest_key;
}

#define CREATES(NAME, RECORDED, PARAMETERS, ...)                                       \
  int MPI_##NAME(MPI_Comm comm, UNWRAP PARAMETERS MPI_Comm *made) {                    \
    uint64_t serial;                                                                   \
    int code = enter_on(comm, traced(comm), SIZELESS(RECORDED, AWAITS_ALL), &serial);  \
    if (!code) code = PMPI_##NAME(comm, __VA_ARGS__ made);                             \
    if (!code) adopt_child(comm, *made), notice_context(comm);                         \
    return leave(serial, code);                                                        \
  }

CREATES(Comm_dup, "Dup", (), )
CREATES(Comm_dup_with_info, "Dup", (MPI_Info info, ), info, )
CREATES(Comm_split, "Split", (int color, int key, ), color, key, )
CREATES(Comm_split_type, "Split_type", (int type, int key, MPI_Info info, ), type, key, info, )
CREATES(Comm_create, "Create", (MPI_Group group, ), group, )
CREATES(Cart_create, "Create_cart", (int n, const int dims[], const int periods[], int reorder, ),
        n, dims, periods, reorder, )
CREATES(Cart_sub, "Sub", (const int kept[], ), kept, )
CREATES(Graph_create, "Create_graph", (int n, const int index[], const int edges[], int reorder, ),
        n, index, edges, reorder, )
CREATES(Dist_graph_create, "Create_dist_graph",
        (int n, const int sources[], const int degrees[], const int targets[], const int weights[], MPI_Info info,
         int reorder, ), n, sources, degrees, targets, weights, info, reorder, )
CREATES(Dist_graph_create_adjacent, "Create_dist_graph_adjacent",
        (int n, const int sources[], const int from[], int m, const int targets[], const int to[], MPI_Info info,
         int reorder, ), n, sources, from, m, targets, to, info, reorder, )

/* Though it does not block, the guard holds it: an unanswered Idup can keep MPI from making any communicator. */
#define BEGINS_COPY(NAME, PARAMETERS, ...)                                                    \
  int MPI_##NAME(MPI_Comm comm, UNWRAP PARAMETERS MPI_Comm *made, MPI_Request *request) {     \
    uint64_t serial;                                                                          \
    int code = enter(traced(comm), SIZELESS("Idup", ANY_MAY_LEAVE), &serial);                 \
    if (!code) code = PMPI_##NAME(live(comm), __VA_ARGS__ made, request);                     \
    if (!code) adopt_unfinished_copy(comm, *made);                                            \
    return track(serial, code, request);                                                      \
  }

BEGINS_COPY(Comm_idup, (), )
#if HAS_Comm_idup_with_info
BEGINS_COPY(Comm_idup_with_info, (MPI_Info info, ), info, )
#endif

/* These are collective over `comm`, and then wait for processes outside it. So each has two records. */
#define CONNECTS(NAME, RECORDED, PARAMETERS, ...)                                 \
  int MPI_##NAME PARAMETERS {                                                     \
    uint64_t serial;                                                              \
    int code = enter(traced(comm), SIZELESS(RECORDED, AWAITS_ALL), &serial);      \
    conclude(serial, code);                                                       \
    return code ? code : RECORD_AS_UNTRACED(RECORDED, PMPI_##NAME(__VA_ARGS__));  \
  }

CONNECTS(Intercomm_create, "Create_intercomm",
         (MPI_Comm comm, int leader, MPI_Comm bridge, int remote, int tag, MPI_Comm *made),
         comm, leader, bridge, remote, tag, made)
CONNECTS(Comm_accept, "Accept", (const char *port, MPI_Info info, int root, MPI_Comm comm, MPI_Comm *made),
         port, info, root, comm, made)
CONNECTS(Comm_connect, "Connect", (const char *port, MPI_Info info, int root, MPI_Comm comm, MPI_Comm *made),
         port, info, root, comm, made)
CONNECTS(Comm_spawn, "Spawn",
         (const char *command, char *argv[], int n, MPI_Info info, int root, MPI_Comm comm, MPI_Comm *made, int codes[]),
         command, argv, n, info, root, comm, made, codes)
CONNECTS(Comm_spawn_multiple, "Spawn_multiple",
         (int n, char *commands[], char **argvs[], const int ns[], const MPI_Info infos[], int root, MPI_Comm comm,
          MPI_Comm *made, int codes[]), n, commands, argvs, ns, infos, root, comm, made, codes)

/* No traced communicator has the members of these as its own, but what they make can be traced. */

int MPI_Comm_create_group(MPI_Comm comm, MPI_Group group, int tag, MPI_Comm *made) {
  int code = RECORD_AS_UNTRACED("Create_group", PMPI_Comm_create_group(comm, group, tag, made));
  if (!code && *made != MPI_COMM_NULL && comm_of(comm)) adopt(*made, mix(comm_of(comm)->id, ~tag), "a group's comm");
  return code;
}

/* Whether all processes on the other side are from our own world, and so run this shim too. */
static int stays_in_world(MPI_Comm merged) {
  MPI_Group own, world, others;
  int strangers;
  PMPI_Comm_group(merged, &own), PMPI_Comm_group(MPI_COMM_WORLD, &world);
  PMPI_Group_difference(own, world, &others);
  PMPI_Group_size(others, &strangers);
  PMPI_Group_free(&own), PMPI_Group_free(&world);
  if (strangers) PMPI_Group_free(&others);
  return !strangers;
}

int MPI_Intercomm_merge(MPI_Comm comm, int high, MPI_Comm *made) {
  int code = RECORD_AS_UNTRACED("Merge", PMPI_Intercomm_merge(comm, high, made));
  if (!code && context.depth == OUTER && comm_of(MPI_COMM_WORLD) && stays_in_world(*made)) adopt(*made, 2, "a merged comm");
  return code;
}

UNTRACED_CALL(Comm_join, , (int socket, MPI_Comm *made), socket, made)
UNTRACED_CALL(Comm_set_info, , (MPI_Comm comm, MPI_Info info), comm, info)
UNTRACED_CALL(Comm_create_from_group, ,
              (MPI_Group group, const char *tag, MPI_Info info, MPI_Errhandler handler, MPI_Comm *made),
              group, tag, info, handler, made)
UNTRACED_CALL(Intercomm_create_from_groups, ,
              (MPI_Group group, int leader, MPI_Group other, int remote, const char *tag, MPI_Info info,
               MPI_Errhandler handler, MPI_Comm *made), group, leader, other, remote, tag, info, handler, made)
UNTRACED_CALL(Session_finalize, , (MPI_Session *session), session)

/* Files, windows and persistent requests may go on using a communicator that the program has freed. */
static void disown(MPI_Comm handle) {
  Comm *comm = handle == MPI_COMM_WORLD ? NULL : comm_of(handle);
  if (!comm) return;
  comm->user = MPI_COMM_NULL;
  comm->has_context = 0;
  release(comm);
}

int MPI_Comm_free(MPI_Comm *handle) {
  disown(*handle);
  return renewing ? MPI_SUCCESS : PMPI_Comm_free(handle);
}

int MPI_Comm_disconnect(MPI_Comm *handle) {
  disown(*handle);
  return RECORD_AS_UNTRACED("Disconnect", PMPI_Comm_disconnect(handle));
}
