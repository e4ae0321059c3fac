import numpy as np


class Laplacian:
    def __init__(self, comm):
        self.comm = comm

    def __matmul__(self, v):
        whole = np.zeros(v.size * self.comm.size + 2)
        self.comm.Allgather(v, whole[1:-1])  # HERE
        return (2 * whole[1:-1] - whole[2:] - whole[:-2]).reshape(self.comm.size, -1)[self.comm.rank]


def conjugate_gradient(a, b, comm, tol=1e-8, maxiter=100):
    x, r, p = np.zeros_like(b), b.copy(), b.copy()
    rr = comm.allreduce(r @ r)
    for _ in range(maxiter):
        ap = a @ p  # HERE
        alpha = rr / comm.allreduce(p @ ap)
        x += alpha * p
        r -= alpha * ap
        rr_new = comm.allreduce(r @ r)
        res_norm = np.linalg.norm(r)
        if res_norm < tol:
            break
        p, rr = r + rr_new / rr * p, rr_new
    return x
