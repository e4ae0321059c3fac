import jax
import mpi4jax
from mpi4py import MPI

JAX_COMM = MPI.COMM_WORLD.Clone()


def total(x):
    return mpi4jax.allreduce(x, op=MPI.SUM, comm=JAX_COMM)


@jax.jit
def solve_normal_equations(design, target):
    def iterate(state):
        x, r, p = state
        ap = total(design.T @ (design @ p))
        alpha = (r @ r) / (p @ ap)
        r_new = r - alpha * ap
        return x + alpha * p, r_new, r_new + (r_new @ r_new) / (r @ r) * p

    def unconverged(state):
        return state[1] @ state[1] > 1e-6

    b = total(design.T @ target)
    return jax.lax.while_loop(unconverged, iterate, (0 * b, b, b))[0]
