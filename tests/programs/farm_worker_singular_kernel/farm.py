from mpi4py import MPI


class Pool:
    def __init__(self, comm):
        self.comm = comm

    def serve(self, function):
        while (job := self.comm.recv(source=0)) is not None:
            self.comm.send(function(job), dest=0)  # HERE

    def map(self, jobs):
        waiting, status = iter(jobs), MPI.Status()
        for worker in range(1, self.comm.size):
            self.comm.send(next(waiting, None), dest=worker)
        for _ in jobs:
            answer = self.comm.recv(source=MPI.ANY_SOURCE, status=status)
            self.comm.send(next(waiting, None), dest=status.source)
            yield answer
