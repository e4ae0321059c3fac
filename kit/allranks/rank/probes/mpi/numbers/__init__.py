"""`--numbers` for MPI: sketch the results of reductions and broadcasts, which are the same on any number of ranks."""
