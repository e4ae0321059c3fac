from mpi4py import MPI


class Halo:
    def __init__(self, cart, u):
        self.faces, self.requests = [], []
        for axis, view in enumerate((u, u.T)):
            for neighbour, edge, ghost in zip(cart.Shift(axis, 1), (view[1], view[-2]), (view[0], view[-1])):
                outbox, inbox = edge.copy(), ghost.copy()
                self.faces.append((edge, outbox, ghost, inbox))
                self.requests += [cart.Send_init(outbox, neighbour, axis), cart.Recv_init(inbox, neighbour, axis)]

    def __enter__(self):
        return self

    def __exit__(self, *exc):
        for request in self.requests:
            request.Free()

    def exchange(self):
        for edge, outbox, _, _ in self.faces:
            outbox[:] = edge
        MPI.Prequest.Startall(self.requests)
        MPI.Request.Waitall(self.requests)
        for _, _, ghost, inbox in self.faces:
            ghost[:] = inbox
