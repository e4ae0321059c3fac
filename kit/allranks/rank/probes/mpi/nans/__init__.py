"""`--nans` under MPI: find the rank and the call that first send a NaN."""
