"""After a long loop rank 0 writes a result, and the others join a last sum only if they see the file."""

import os
import sys
import time

from mpi4py import MPI


def main(corrected, steps=2000):
    comm = MPI.COMM_WORLD
    if comm.rank == 0 and os.path.exists("result.txt"):
        os.remove("result.txt")
    for _ in range(steps):
        total = comm.allreduce(1)
    if comm.rank == 0:
        with open("result.txt", "w") as file:
            file.write(str(total))
    if corrected:
        comm.Barrier()
    time.sleep(0.1)  # some cleaning up, which hides the race
    if os.path.exists("result.txt"):
        print("ranks that saw it", comm.allreduce(1))


if __name__ == "__main__":
    main(corrected=sys.argv[1:] == ["corrected"])
