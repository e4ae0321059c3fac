"""The Flax loop of `training` under `record --numbers`, whose cost follows the weights and not the batch."""

from benchmarks.jobs import Plain, RecordedWithNumbers
from benchmarks.training import EPOCH, WORKLOAD, compare

EPOCHS = {
    "a step": (EPOCH, 8),
    "a step with 4 times the batch": ("next_turn(epoch, {steps}, 4)", 8),
    "a step with 16 times the batch": ("next_turn(epoch, {steps}, 16)", 8),
}


def main():
    compare(WORKLOAD, EPOCHS, ranks=2, starts=1, kinds={"plain": Plain, "record --numbers": RecordedWithNumbers})
