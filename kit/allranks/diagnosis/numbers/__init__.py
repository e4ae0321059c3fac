"""Compare the numbers of two runs. `comparison.compare` is the way in, and `outcome` has what it returns.

runs           add up the ranks' sketches, call by call
pairs          which launches of the two runs stand for each other
resumption     where one run goes on from the other, and `losses` what it lacks there
gaps           how far their arrays are apart
allowances     how much of that rounding explains
launches       the first launch that differs by more, and the `drift` until there
investigation  what is to blame in that launch. `wording` says so, and `points` has the figures for the views.
    inside         the operation, from its `inner_values` and their `counterparts`
    partitioner    an operation whose equal operands gave another result
    patterns       what is special about a difference
agreement      what it means if no launch differs, and `coverage` whether a script's runs were a fair test
reductions     all of that for MPI, by line and occurrence
"""
