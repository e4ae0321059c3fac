import numpy as np
from mpi4py import MPI


def migrate(comm, x, tag):
    owner = x.astype(int)
    parcels = {int(dest): x[owner == dest] for dest in np.unique(owner) if dest != comm.rank}
    sends = [comm.Issend(parcel, dest, tag) for dest, parcel in parcels.items()]
    kept, status, barrier = [x[owner == comm.rank]], MPI.Status(), None
    while barrier is None or not barrier.Test():
        if comm.Iprobe(MPI.ANY_SOURCE, tag, status):
            kept.append(np.empty(status.Get_count(MPI.DOUBLE)))
            comm.Recv(kept[-1], status.source, tag)
        if barrier is None and MPI.Request.Testall(sends):
            barrier = comm.Ibarrier()
    return np.sort(np.concatenate(kept))
