# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": [], "plain": "error", "cause": "error", "culprits": [0], "advice": "comm.irecv(bytearray(1 << 24)", "fixes": [["irecv(", "irecv(bytearray(1 << 24), "]]}
"""The workers' results have grown past the 32 KiB that mpi4py's irecv reserves."""
from mpi4py import MPI

comm = MPI.COMM_WORLD
result, expected = 100_000, 100_000
if comm.rank:
    comm.send(list(range(50_000)), dest=0)
else:
    requests = [comm.irecv(source=worker) for worker in (1, 2)]
    result = sum(len(request.wait()) for request in requests)  # HERE
comm.Barrier()
