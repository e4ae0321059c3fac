"""Sum up how one rank spends its time, from its own records and samples alone.

    `rounds`      cuts the records into gaps and waits
    `steady`      picks those that lie within a loop
    `histograms`  keeps their lengths, and tells pauses from what is usual
    `profile`     sums the samples by line, and `course` the gaps by period
    `sums`        does all that block by block, and gives a `Timing`
    `stored`      is the file that holds the latest one. It alone needs no NumPy.

An agent does this while its rank runs, so the sums outlast the rings. The diagnosis does it for a trace that has none.
"""
