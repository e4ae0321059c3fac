"""Compare the numbers of two runs. `comparison.compare` is the way in, and `outcome` has what it returns.

runs         add up the ranks' sketches, call by call
pairs        which launches of the two runs stand for each other
resumption   where one run goes on from the other, and `losses` what it lacks there
gaps         how far their arrays are apart
allowances   how much of that rounding explains
launches     the first launch that differs by more
    inside       the operation within it, from its `inner_values` and their `counterparts`
coverage     whether two runs of a script compare one device with many at all
partitioner  an operation whose equal operands gave another result
reductions   the same for MPI, by line and occurrence
patterns     what is special about a difference
"""
