from mpi4py import MPI


class CatalogueWriter:
    def __init__(self, comm, name):
        self.comm, self.name = comm, name

    def __enter__(self):
        self.file = MPI.File.Open(self.comm, self.name, MPI.MODE_WRONLY | MPI.MODE_CREATE)
        return self

    def __exit__(self, *exc):
        self.file.Close()  # HERE

    def append(self, masses):
        n_halos = len(masses)
        first = self.comm.exscan(n_halos) or 0
        if n_halos > 0:
            self.file.Write_at_all(first * masses.itemsize, masses)  # HERE
