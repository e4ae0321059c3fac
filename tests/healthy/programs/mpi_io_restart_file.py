# case: {"runtime": "mpi", "ranks": 2}
"""Modelled on a simulation restart file: a header, subarray views, and a read with another layout."""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
ROWS, COLS, HEADER = 4 * size, 3 * size, 16
whole = np.arange(ROWS * COLS, dtype="d").reshape(ROWS, COLS)
mine = whole[:, 3 * rank : 3 * rank + 3].copy()
view = MPI.DOUBLE.Create_subarray(whole.shape, mine.shape, (0, 3 * rank)).Commit()

try:
    restart = MPI.File.Open(comm, "restart.bin", MPI.MODE_RDONLY)
except MPI.Exception as error:
    assert error.Get_error_class() == MPI.ERR_NO_SUCH_FILE
else:
    restart.Close()
    raise SystemExit("expected a cold start")

info = MPI.Info.Create({"access_style": "write_once"})
file = MPI.File.Open(comm, "restart.bin", MPI.MODE_CREATE | MPI.MODE_WRONLY, info)
info.Free()
if rank == 0:
    file.Write_at(0, np.array(whole.shape, np.int64))
file.Set_view(HEADER, MPI.DOUBLE, view)
file.Write_all(mine)
file.Write_all_begin(doubled := 2 * mine)
file.Write_all_end(doubled)
file.Close()
view.Free()
comm.Barrier()

file = MPI.File.Open(comm, "restart.bin")
shape, slab = np.empty(2, np.int64), np.empty((4, COLS))
file.Read_at_all(0, shape)
file.Iread_at(HEADER + whole.nbytes + rank * slab.nbytes, slab).Wait()
assert tuple(shape) == whole.shape and file.Get_size() == HEADER + 2 * whole.nbytes
file.Close()
np.testing.assert_array_equal(slab, 2 * whole[4 * rank : 4 * rank + 4])
comm.Barrier()
if rank == 0:
    MPI.File.Delete("restart.bin")
print(f"rank {rank} answer {slab.sum():.4g}\n", end="")
