"""The agreement before a JAX collective. MPI ranks agree among themselves, in `rank/probes/native/mpi_shim.c`."""
