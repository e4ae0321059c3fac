"""What we know about JAX, XLA, MPI, NCCL and launchers: their calls, their messages and their variables."""
