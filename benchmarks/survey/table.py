"""The survey's rows: what some work costs, beside its plain counterpart."""

import contextlib
import ctypes
import re
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import duration, peak_memory, timed

_TOO_STEEP = 15  # times the time, for ten times the work
_COLUMNS = "{:>7} {:>9} {:>8} | {:>7} {:>7} {:>9} {:>8} | {}"
_LEGEND = """\
ratio: of the wall time to the plain counterpart's, which is in brackets unless it is plain processes
+MiB, +CPU: the peak memory and the CPU time beyond the counterpart's, in all processes and so in the agents too
growth: of the time, from the usual size. A ! marks work that grows faster than its job and its counterpart.
"""


class Cost(NamedTuple):
    seconds: float
    cpu: float | None = None
    peak: int | None = None  # in bytes; for processes that were running already, beyond their size at the start


class Row(NamedTuple):
    """`plain` and `ours` hold the cost at the usual size and then, if the work has a size, at ten times that."""

    label: str
    plain: list[Cost]
    ours: list[Cost]

    @property
    def ratios(self):
        return [ours.seconds / plain.seconds for plain, ours in zip(self.plain, self.ours)]

    def extra_memory(self, index):
        return f"{(self.ours[index].peak - self.plain[index].peak) / 2**20:+.0f}"

    def __str__(self):
        usual = [f"{self.ratios[0]:.2f}x", duration(self.ours[0].seconds)]
        if self.ours[0].cpu is None:
            return _COLUMNS.format(*usual, "", "", "", "", "", self.label)
        usual.append(self.extra_memory(0))
        extra_cpu = duration(self.ours[-1].cpu - self.plain[-1].cpu)
        if len(self.ours) == 1:
            return _COLUMNS.format(*usual, "", "", extra_cpu, "", self.label)
        growth = self.ours[1].seconds / self.ours[0].seconds
        is_steep = growth > _TOO_STEEP and self.ratios[1] > 1.5 * self.ratios[0]
        tenfold = [f"{self.ratios[1]:.2f}x", self.extra_memory(1), extra_cpu, f"{'!' * is_steep}{growth:.1f}x"]
        return _COLUMNS.format(*usual, *tenfold, self.label)


class Table:
    def __init__(self, pattern):
        self._pattern = re.compile(pattern)
        self._rows = []
        self.failures = {}  # tracebacks, by what was being measured

    def wants(self, *labels):
        return any(self._pattern.search(label) for label in labels)

    def add(self, label, plain, ours):
        if self.wants(label):
            self._rows.append(Row(label, plain, ours))

    @contextlib.contextmanager
    def attempt(self, label):
        """Keep an error for the end, so that it does not cost the rows after it."""
        try:
            yield
        except Exception:
            self.failures[label] = traceback.format_exc()

    def print(self):
        for label, error in self.failures.items():
            print(f"FAILED: {label}\n{error}")
        print(_LEGEND)
        print(f"{'the usual size':26} | {'ten times that':34} |")
        print(_COLUMNS.format("ratio", "time", "+MiB", "ratio", "+MiB", "+CPU", "growth", "work, way in"))
        for row in sorted(self._rows, key=lambda row: max(row.ratios), reverse=True):
            print(row)


def best_of(tries, measure):
    """Noise only adds time. But memory that a first try has freed is often kept, so later ones seem to need none."""
    costs = [measure() for _ in range(tries)]
    fastest = min(costs, key=lambda cost: cost.seconds)
    return Cost(fastest.seconds, fastest.cpu, max(cost.peak for cost in costs))


def cost_of(action, family):
    """Return what an action costs the processes that `family()` lists, unless they end meanwhile."""
    sizes, cpu_times = Counter(), Counter()
    for process in family():
        with contextlib.suppress(OSError):  # it has ended
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets its peak
        sizes[process.pid], cpu_times[process.pid] = peak_memory(process.pid), _cpu_time(process.pid)
    seconds = timed(action)
    cpu = peak = 0
    for process in family():
        cpu += max(0, _cpu_time(process.pid) - cpu_times[process.pid])
        peak += max(0, peak_memory(process.pid) - sizes[process.pid])
    return Cost(seconds, cpu, peak)


def _cpu_time(pid):
    """Return a process's CPU time, or 0 if it has ended. psutil would give it in steps of 10 ms."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0:
        with contextlib.suppress(OSError):
            return time.clock_gettime(clock.value)
    return 0
