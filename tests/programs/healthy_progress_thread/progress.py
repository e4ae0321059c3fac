import threading

from mpi4py import MPI


class Progress:
    def __init__(self, comm):
        self.comm, self.notes = comm.Dup(), []
        self.listener = threading.Thread(target=self._listen) if comm.rank == 0 else None

    def __enter__(self):
        if self.listener:
            self.listener.start()
        return self

    def __exit__(self, *exc):
        self.note(None)
        if self.listener:
            self.listener.join()
        self.comm.Free()

    def note(self, step):
        self.comm.send(step, dest=0)

    def _listen(self):
        running = self.comm.size
        while running:
            step = self.comm.recv(source=MPI.ANY_SOURCE)
            if step is None:
                running -= 1
            else:
                self.notes.append(step)
