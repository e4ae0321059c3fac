"""Every feature by every way in, at a usual size and at ten times that, with the worst ratios first.

    python -m benchmarks.survey [PATTERN]

The pattern picks rows by their labels, such as "launches, record" or "^report". Each figure is the best of one or
two tries, so this finds what is slow, and the other benchmarks say precisely how slow.

    `ranks`     has one job for each way in do all the `workloads`
    `notebook`  times the magics in a real kernel
    `commands`  times whole commands: empty scripts, test suites, `report`, `diff` and `peek`
    `table`     holds the rows, and prints them
"""

from benchmarks.survey import commands, notebook, ranks
from benchmarks.survey.table import Table


def main(pattern=""):
    table = Table(pattern)
    try:
        for part in (ranks, notebook, commands):
            with table.attempt(part.__name__):
                part.measure(table)
    finally:
        table.print()
    if table.failures:
        raise SystemExit(f"These have no rows, for the errors above the table: {'; '.join(table.failures)}")
