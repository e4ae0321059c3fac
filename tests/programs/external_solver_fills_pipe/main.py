# case: {"runtime": "mpi", "ranks": 4, "devices": 1, "needs": [], "plain": "hang", "cause": "blocked", "culprits": [3], "says": ["wait|subprocess"], "timeout": 4, "fix": ["calculator.py", "            child.wait()  # HERE\n", ""]}
"""Each rank runs an external solver and waits for it before reading its output. On rank 3 the log outgrows
the pipe, so both stand still. Rank 2 waits for it in their pair, and ranks 0-1 wait in the final sum."""

from calculator import ExternalCalculator
from mpi4py import MPI

SCF_CYCLES = [(10, 12, 11, 14), (12, 11, 15, 20000)]


def main():
    world = MPI.COMM_WORLD
    image = world.Split(world.rank // 2, world.rank)
    calculator = ExternalCalculator()
    for cycles in SCF_CYCLES:
        energy = calculator.energy(cycles[world.rank])  # HERE
        image_energy = image.allreduce(energy)
        barrier_height = world.allreduce(image_energy, op=MPI.MAX)
        if world.rank == 0:
            print("highest image", barrier_height)
    image.Free()


if __name__ == "__main__":
    main()
