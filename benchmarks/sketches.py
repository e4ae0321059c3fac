"""The Flax loop of `training` under `record --numbers`."""

from benchmarks.jobs import Plain, RecordedWithNumbers
from benchmarks.training import EPOCHS, WORKLOAD, compare


def main():
    epochs = {title: (expression, 6) for title, (expression, _) in EPOCHS.items()}
    compare(WORKLOAD, epochs, ranks=2, starts=1, kinds={"plain": Plain, "record --numbers": RecordedWithNumbers})
