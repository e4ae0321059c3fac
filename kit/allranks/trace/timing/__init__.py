"""Sum up how one rank spends its time, from its own records and samples alone.

    `threads`     picks the records of the thread that runs the loop
    `rounds`      cuts those into rounds: the gap before a call, and the wait in it
    `steady`      picks the rounds that lie within a loop, which leaves out start-up and tail
    `histograms`  keeps their lengths, and tells pauses from what is usual
    `profile`     sums the samples by line, `periods` the rounds by time, and `devices` XLA's CPU time
    `sums`        does all that block by block, and gives a `Timing`
    `stored`      is the file that holds the latest one. It alone needs no NumPy.

An agent does this while its rank runs, so the sums outlast the rings. The diagnosis does it for a trace that has none.
"""
