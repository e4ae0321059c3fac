# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": [], "plain": "error", "cause": "error", "culprits": [2], "says": ["LinAlgError", "positive definite"], "fix": ["likelihood.py", "noise * np.eye(6)", "(noise + 1e-6) * np.eye(6)"]}
"""The second job has no noise and a repeated sample, so its Cholesky factor fails on worker 2.
The master waits for that result from any source, and worker 1 has long been told to stop."""

from farm import Pool
from likelihood import log_determinant
from mpi4py import MPI


def main():
    pool = Pool(MPI.COMM_WORLD)
    if pool.comm.rank > 0:
        pool.serve(log_determinant)  # HERE
    else:
        print(sorted(pool.map([0.1, 0.0, 0.2, 0.5, 1.0])))


if __name__ == "__main__":
    main()
