# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": [], "plain": "wrong result", "cause": "order", "culprits": [0], "fix": ["domains.py", "        return [self.post_energy(), self.post_mass()]  # HERE", "        return [self.post_mass(), self.post_energy()]"]}
"""The subclass for the wall posts its two non-blocking sums in the opposite order. Both are one double,
so nothing fails, and rank 0's energy is added to the others' mass."""

from domains import Domain, WallDomain
from mpi4py import MPI


def main():
    comm = MPI.COMM_WORLD
    domain = (WallDomain if comm.rank == 0 else Domain)(comm)
    for _ in range(3):
        requests = domain.start_diagnostics()  # HERE
        domain.cool()
        MPI.Request.Waitall(requests)
    return domain.mass[0]


if __name__ == "__main__":
    result, expected = main(), 30.0
    print("total mass:", result)
