# case: {"runtime": "mpi", "ranks": 4, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": [], "timeout": 4}
"""Two Markov chains are advanced block by block on three workers, so worker 3 sits in recv for about 13 s.
The master polls, keeps the other two busy, and stops everybody at the end."""

from mpi4py import MPI
from scheduler import Master, work


def main():
    comm = MPI.COMM_WORLD
    blocks = Master(comm).run(chains=2, length=26) if comm.rank == 0 else work(comm)
    everyone = comm.allgather(blocks)
    assert everyone == [52, 26, 26, 0]


if __name__ == "__main__":
    main()
