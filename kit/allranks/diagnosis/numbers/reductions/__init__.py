"""Compare the reductions and broadcasts of two runs of mpi4py or mpi4jax. `judge.compare_reductions` is the way in.

calls     join the ranks' sketches, and pair the runs' calls by line and occurrence
series    the gaps between the results, and how much of them rounding explains
reasons   why a line may differ by right
wording   the first difference in words
"""
