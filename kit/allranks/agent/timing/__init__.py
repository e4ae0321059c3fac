"""Keep the sums from which the diagnosis tells who held a job up. `trace/timing` has the arithmetic.

`timekeeper`  follows the cells, and stores the sums
`summing`     feeds them with one cell's records, and is loaded only for a loop that lasts, since it needs NumPy
`spots`       says what a sample of the rank's thread stands for
"""
