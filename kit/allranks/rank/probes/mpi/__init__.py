"""Hooks into mpi4py and mpi4jax. The MPI calls themselves are recorded by the shim in `rank/probes/native`."""
