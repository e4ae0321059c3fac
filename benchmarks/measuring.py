"""What all benchmarks share: interleaved rounds, ratios with their confidence, and the cost of whole jobs."""

import contextlib
import ctypes
import itertools
import math
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from allranks.protocol.channel import LOOPBACK, free_port
from tests.ranks import ALLRANKS
from tests.recording.jobs import INITIALIZE, kill, mpiexec

_PR_SET_CHILD_SUBREAPER = 36
# A rank that calls JAX's coordinator before it listens tries again only after a second, which would be noise.
AWAIT_COORDINATOR = """\
import jax, socket, sys, time
while sys.argv[3] != "0":
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", int(sys.argv[1].split(":")[1]))) == 0:
            break
    time.sleep(0.002)
"""

# Rounds and ratios


class Ratio(NamedTuple):
    """A median over rounds, and its 95% confidence interval."""

    middle: float
    low: float
    high: float

    def __str__(self):
        return f"{self.middle:.3f}x ({self.low:.3f}-{self.high:.3f})"


def ratio(values, baseline):
    """Compare two variants round by round, so that a change of the machine's speed falls on both."""
    return Ratio(*median_with_interval([value / base for value, base in zip(values, baseline)]))


def median_with_interval(values):
    """Return the median and its 95% interval by the sign test. With fewer than nine values, that is their range."""
    ordered, count = sorted(values), len(values)
    left_out, chance = 0, (1 + count) / 2**count
    while chance <= 0.025:
        left_out += 1
        chance += math.comb(count, left_out + 1) / 2**count
    return statistics.median(ordered), ordered[left_out], ordered[-1 - left_out]


def interleave(variants, rounds):
    """Each variant returns its own measurement. The order turns round, so that drift favours none."""
    samples = {name: [] for name in variants}
    for number in range(rounds):
        for name in list(variants)[:: 1 if number % 2 else -1]:
            samples[name].append(variants[name]())
    return samples


def interleave_for(seconds, variants):
    """Like `interleave`, with as many rounds as fit into this time, but at least three."""
    samples = {name: [] for name in variants}
    began, order = time.monotonic(), list(variants)
    for rounds in itertools.count(1):
        order.reverse()
        for name in order:
            samples[name].append(variants[name]())
        spent = time.monotonic() - began
        if rounds >= 3 and spent + spent / rounds > seconds:
            break
    return samples


def report(title, samples):
    """Print seconds by variant, as `interleave` gives them. The first variant is the baseline."""
    (base_name, base), *others = samples.items()
    print(f"{title}: {base_name} {duration(statistics.median(base))}")
    for name, values in others:
        print(f"    {name}: {duration(statistics.median(values))}, {ratio(values, base)}", flush=True)


def report_added(title, samples):
    """Like `report`, with the time that each variant adds."""
    (base_name, base), *others = samples.items()
    print(f"{title}: {base_name} {duration(statistics.median(base))}")
    for name, values in others:
        added, low, high = map(duration, median_with_interval([own - usual for own, usual in zip(values, base)]))
        print(f"    {name}: {ratio(values, base)}, adds {added} ({low} to {high})", flush=True)


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def duration(seconds):
    for unit, scale in (("s", 1), ("ms", 1e3)):
        if abs(seconds) * scale >= 1:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"


def mebibytes(size):
    return f"{size / 2**20:,.0f} MiB"


# Whole jobs


class Usage(NamedTuple):
    """What some commands took, with all that they started. That includes agents, which are nobody's children."""

    seconds: float  # until the commands had ended
    cpu: float
    peak: int  # the sum of each process's largest resident size, in bytes. It may miss the last tenth of a job.
    output: str  # stdout and stderr


def run_job(source, way, runtime="jax", *, size=2, flags=(), env=(), folder=None):
    """Run a script on fresh ranks, and return its `Usage`. Under JAX it finds `jax.distributed` initialised.

    Args:
        source: the script's text.
        way: "plain", "record" or "run".
        runtime: "jax" or "mpi".
        size: the number of ranks.
        flags: for `allranks record` or `allranks run`.
        env: further variables.
        folder: where to run. A recorded job leaves its `trace` there. By default, a temporary one.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(folder or scratch)
        return run_commands(job_commands(folder, source, way, runtime, size, flags), folder, env=env)


def job_commands(folder, source, way, runtime, size=2, flags=()):
    """Write the script into the folder, and return the commands that start it there."""
    if runtime == "jax":
        source = f"{AWAIT_COORDINATOR}{INITIALIZE}\n{source}"
    (folder / "job.py").write_text(source)
    address = f"{LOOPBACK}:{free_port(LOOPBACK)}"
    if way == "run":
        return [[ALLRANKS, "run", "job.py", "-n", size, "--runtime", runtime, *flags, "--", address, size, 0]]
    starters = {"plain": [sys.executable], "record": [ALLRANKS, "record", "--out", "trace", *flags]}
    command = [*starters[way], "job.py"]
    if runtime == "mpi":
        return [mpiexec(size) + command]
    return [[*command, address, size, rank] for rank in range(size)]


def run_commands(commands, folder=None, *, env=(), status=0, meanwhile=None):
    """Run commands side by side, which must all end with this status, and return their `Usage`.

    `meanwhile` is called while they run, with a function that lists their processes.
    """
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that orphans come to us, and with them their CPU time
    strangers = set(psutil.Process().children(recursive=True))
    cpu_before = _cpu_of_ended_children()
    with tempfile.TemporaryFile("w+", errors="replace") as log, _watching_memory(strangers) as peaks:
        options = {"cwd": folder, "env": _environment(env), "stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        began = time.perf_counter()
        jobs = [subprocess.Popen(list(map(str, command)), **options) for command in commands]
        try:
            if meanwhile:
                meanwhile(lambda: _family(strangers))
            statuses = {job.wait() for job in jobs}
        except Exception as error:
            error.add_note(_text_of(log)[-4000:])
            raise
        finally:
            kill(jobs)
        seconds = time.perf_counter() - began
        psutil.wait_procs(_family(strangers), timeout=30)
        output = _text_of(log)
    assert statuses == {status}, output[-4000:]
    return Usage(seconds, _cpu_of_ended_children() - cpu_before, sum(peaks.values()), output)


def _text_of(file):
    file.seek(0)
    return file.read()


def _environment(further):
    """Return the variables of a usual job, whose Python keeps its compiled modules and buffers its output."""
    variables = os.environ | {"JAX_PLATFORMS": "cpu", "FI_TCP_IFACE": "lo"}
    variables["PYTEST_ADDOPTS"] = "-p no:nbval -p no:hypothesispytest"  # our own tests' plugins take seconds to load
    for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED"):
        variables.pop(name, None)
    return variables | dict(further)


def _cpu_of_ended_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _family(strangers):
    return set(psutil.Process().children(recursive=True)) - strangers


@contextlib.contextmanager
def _watching_memory(strangers):
    """Yield the peak of each new process, by pid. `ru_maxrss` would not do: a child inherits that of its parent."""
    peaks, done = {}, threading.Event()

    def watch():
        pause = 0.02  # it grows, since a look takes its time from the ranks
        while not done.wait(pause):
            pause = min(1.1 * pause, 0.5)
            for process in _family(strangers):
                if peak := peak_memory(process.pid):
                    peaks[process.pid] = peak

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()


def peak_memory(pid="self"):
    """Return the largest resident size of a process so far, in bytes, or 0 if it has ended."""
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024
    return 0
