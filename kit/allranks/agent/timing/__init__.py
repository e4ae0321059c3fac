"""Keep the sums from which the diagnosis tells who held a job up. `trace/timing` has the arithmetic.

    `timekeeper`  follows the cells, and stores the sums
    `loops`       tells when a cell is worth it
    `summing`     feeds the sums with one cell's records
    `spots`       says what a sample of the rank's thread stands for

Only `summing` needs NumPy, so a job without a loop never loads that.
"""
