# case: {"runtime": "mpi", "ranks": 2}
"""Modelled on a pseudo-spectral code: a slab FFT whose transpose is an Alltoallw of subarrays."""

import mpi4py

mpi4py.rc.initialize = False
mpi4py.rc.finalize = False


def main():
    import numpy as np
    from mpi4py import MPI

    MPI.Init_thread(MPI.THREAD_FUNNELED)
    comm = MPI.COMM_WORLD
    rank, size = comm.rank, comm.size
    n, m = 4 * size, 4
    element = MPI.C_DOUBLE_COMPLEX
    row_types = [element.Create_subarray((m, n), (m, m), (0, m * r)).Commit() for r in range(size)]
    column_types = [element.Create_subarray((n, m), (m, m), (m * r, 0)).Commit() for r in range(size)]
    layout = ([1] * size, [0] * size)

    field = np.random.default_rng(2).normal(size=(n, n))
    mine = slice(m * rank, m * rank + m)
    rows, columns = np.fft.fft(field[mine], axis=1), np.empty((n, m), complex)
    comm.Alltoallw([rows, layout, row_types], [columns, layout, column_types])
    spectrum = np.fft.fft(columns, axis=0)
    np.testing.assert_allclose(spectrum, np.fft.fft2(field)[:, mine], atol=1e-10)

    power_by_row, my_power = (np.abs(spectrum) ** 2).sum(axis=1) / n**2, np.empty(m)
    comm.Reduce_scatter_block(power_by_row, my_power)
    cumulative = np.empty(1)
    comm.Scan(my_power.sum(keepdims=True), cumulative)
    if rank == size - 1:
        assert np.isclose(cumulative[0], (field**2).sum())

    columns[:] = np.fft.ifft(spectrum, axis=0)
    comm.Alltoallw([columns, layout, column_types], [rows, layout, row_types])
    np.testing.assert_allclose(np.fft.ifft(rows, axis=1).real, field[mine], atol=1e-10)
    for datatype in row_types + column_types:
        datatype.Free()
    MPI.Finalize()
    print(f"rank {rank} answer {cumulative[0]:.4g}\n", end="")


if __name__ == "__main__":
    main()
