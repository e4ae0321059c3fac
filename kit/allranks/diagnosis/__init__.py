"""Turn a cell's trace into a verdict, with pure functions.

`evidence` builds two structures: an alignment of each group's collectives, and one graph of who waits for whom.
Each module in `causes` reads them, and `verdict` holds the table that says which cause wins.
"""
