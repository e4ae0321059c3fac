"""Rank 0 takes the parts in the order in which they come. Higher ranks have more work, so that is usually right."""

import sys
import time

from mpi4py import MPI


def main(corrected):
    comm = MPI.COMM_WORLD
    workers = list(range(1, comm.size))
    comm.Barrier()
    if comm.rank == 0:
        parts = [comm.recv(source=worker if corrected else MPI.ANY_SOURCE) for worker in workers]
        assert parts == workers, f"the parts came as {parts}"
    else:
        time.sleep(0.1 * comm.rank)
        comm.send(comm.rank, dest=0)
    comm.Barrier()


if __name__ == "__main__":
    main(corrected=sys.argv[1:] == ["corrected"])
