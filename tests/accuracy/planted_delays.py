"""Programs in which one rank loses time for a known reason, and their twins, in which it does not.

A step sleeps in place of working, so that four ranks fit on two cores. Throttling is left out, since it would take a
control group of our own.
"""

import itertools
import os
import statistics
import textwrap
from dataclasses import dataclass

from tests.ranks import SETUPS

STEPS = 80
STEP_SECONDS = 0.05
SHARES = (0.05, 0.3, 0.1, 0.5, 0.2)
SIZES = (2, 3, 4)
TOLERANCE = 0.2
_NOTED_SHARE = 0.06  # a little above the note's 5%, since the gain is measured too
_NOTED_RIVAL_SECONDS = 1.2

# For each line of input, it takes a CPU for so many seconds, or wakes its stopped parent after them.
_HELPER = """
import os, signal, sys, time
for line in sys.stdin:
    order, seconds = line.split()
    until = time.perf_counter() + float(seconds)
    if order == "wake":
        time.sleep(float(seconds))
        while ") T " not in open(f"/proc/{os.getppid()}/stat").read():
            time.sleep(0.001)
        os.kill(os.getppid(), signal.SIGCONT)
    while time.perf_counter() < until:
        pass
    print(flush=True)
"""

_COMMON_SETUP = f"""
import concurrent.futures, gc, os, select, signal, subprocess, sys

helper = subprocess.Popen([sys.executable, "-c", {_HELPER!r}], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
loaders = concurrent.futures.ThreadPoolExecutor(1, "loader")
cpus = os.sched_getaffinity(0)
os.sched_setaffinity(helper.pid, [min(cpus)])
gc.freeze()  # so that a collection takes milliseconds, and the delay can be dosed
index = [[number] for number in range(100_000)]
"""

_RUNTIME_SETUPS = {
    "jax": """
import itertools

def solve(iterations):
    block = jnp.eye(128) * 0.99 + 1e-5 * iterations[0]
    block = jax.lax.fori_loop(0, iterations[0].astype(int), lambda _, b: jnp.tanh(b @ b), block)
    return jax.lax.psum(block.sum(), "data")

train = jax.jit(jax.shard_map(solve, mesh=mesh, in_specs=P("data"), out_specs=P()))
augment, lengths = jax.jit(lambda x: x + 1), itertools.count(1)
augment(np.ones(next(lengths)))
timings = []
for _ in range(4):
    began = time.perf_counter()
    float(train(spread([1000 * (rank == 0)])))
    timings.append(time.perf_counter() - began)
iterations_per_second = 1000 / min(timings)
""",
    "mpi": "",
}
_COMMUNICATION = {"jax": "float(train(spread([iterations])))", "mpi": "comm.allreduce(step)"}

_PROGRAM = """\
def read(seconds):
    time.sleep(seconds)

def prepare(seconds):
    until = time.perf_counter() + seconds
{delay}

owed, ends = 0.0, []
for step in range(-1, {steps}):
    iterations = 0
    if rank == {culprit} and step >= 0 and step % {period} == 0:
        owed += {seconds}
        {payment}
    time.sleep({step_seconds})
    {communication}
    ends.append(time.perf_counter())
"""
_ON_HOST = "before = time.perf_counter(); prepare(max(owed, 0)); owed -= time.perf_counter() - before"
_ON_DEVICE = "iterations, owed = owed * iterations_per_second, 0.0"


@dataclass(frozen=True)
class Kind:
    """A way to lose `seconds`, or the time `until` then. It is lost on the only line of `code`, or the marked one."""

    reason: str  # as `Report.delays` gives it
    code: str
    says: str = ""
    needs_jax: bool = False


KINDS = {
    "computing": Kind("computing", "while time.perf_counter() < until: sum(range(1000))"),
    "sleeping": Kind("waiting", "time.sleep(seconds)"),
    "loader": Kind("waiting", "loaders.submit(read, seconds).result()", says="thread loader_0"),
    "garbage": Kind("garbage collection", "while time.perf_counter() < until: gc.collect()"),
    "compiling": Kind(
        "compiling", "while time.perf_counter() < until: augment(np.ones(next(lengths)))", needs_jax=True
    ),
    "rival": Kind(
        "descheduled",
        "os.sched_setaffinity(0, [min(cpus)])\n"
        "helper.stdin.write(b'burn %f\\n' % seconds)\n"
        "while not select.select([helper.stdout], [], [], 0)[0]: os.sched_yield()  # HERE\n"
        "helper.stdout.read(1)\n"
        "os.sched_setaffinity(0, cpus)",
    ),
    "stopped": Kind(
        "descheduled",
        "helper.stdin.write(b'wake %f\\n' % seconds)\n"
        "os.kill(os.getpid(), signal.SIGSTOP)  # HERE\n"
        "helper.stdout.read(1)",
    ),
    "device": Kind("device", "pass", says="solve", needs_jax=True),
}


def setup(runtime):
    return SETUPS[runtime] + _RUNTIME_SETUPS[runtime] + _COMMON_SETUP


@dataclass(frozen=True)
class Planted:
    """A loop that leaves the end of each step in `ends`. With a `share` of 0 it is the twin of all others."""

    runtime: str
    size: int
    name: str = "sleeping"
    share: float = 0.0  # of the loop, roughly
    culprit: int = -1
    period: int = 1  # of the steps in which it is late

    def __str__(self):
        return f"{self.name}, {self.share:.0%} on rank {self.culprit} of {self.size}, every {self.period} steps"

    @property
    def source(self):
        return _PROGRAM.format(
            delay=textwrap.indent(KINDS[self.name].code, "    "),
            steps=STEPS,
            culprit=self.culprit,
            period=self.period,
            seconds=self.period * STEP_SECONDS * self.share / (1 - self.share),
            payment=_ON_DEVICE if self.name == "device" else _ON_HOST,
            step_seconds=STEP_SECONDS,
            communication=_COMMUNICATION[self.runtime],
        )

    @property
    def line(self):
        lines = self.source.splitlines()
        wanted = KINDS[self.name].code
        if self.name == "device":
            wanted = _COMMUNICATION[self.runtime]
        elif "# HERE" in wanted:
            wanted = "# HERE"
        return max(number for number, line in enumerate(lines, 1) if line.endswith(wanted))

    def fault_in(self, report, gain, loop_seconds):
        """Say what is wrong with the report, given the seconds by which the twin's loop was shorter."""
        kind, table = KINDS[self.name], report.delays
        if report.cause != "none":
            return f"a finding, {report.cause}"
        if table.empty:
            return "no delay"
        top = table.loc[table["seconds"].idxmax()]
        if top["rank"] != self.culprit:
            return f"rank {top['rank']}"
        if not str(top["site"]).endswith(f":{self.line}"):
            return f"{top['site']}, not line {self.line}"
        if top["reason"] != kind.reason:
            return f"{top['reason']}, not {kind.reason}"
        if abs(self.seconds_in(report) - gain) > TOLERANCE * gain:
            return f"{self.seconds_in(report):.2f} s, not {gain:.2f} s"
        notes = [note for note in report.notes if "held the job up" in note]
        if self._deserves_note(gain, loop_seconds) and not (len(notes) == 1 and kind.says in notes[0]):
            return f"not one note that says {kind.says or 'so'}"
        return None

    def _deserves_note(self, gain, loop_seconds):
        """A rival for the CPU may be another rank, or a passing job of the machine's. Then only the table has it."""
        if self.name == "rival":
            return gain >= _NOTED_RIVAL_SECONDS and self.size <= len(os.sched_getaffinity(0))
        return gain >= _NOTED_SHARE * loop_seconds

    def seconds_in(self, report):
        table = report.delays
        return table["seconds"][table["rank"] == self.culprit].sum()


def calm_seconds(ends):
    """The length of a loop without the machine's hiccups. Any five steps in a row hold as much of a planted delay."""
    fives = sorted(ends[5::5] - ends[:-5:5])
    return STEPS / 5 * statistics.mean(fives[2:-2])


def programs(runtime):
    """Return every kind for each number of ranks, with the shares, culprits and periods taking turns."""
    names = [name for name, kind in KINDS.items() if runtime == "jax" or not kind.needs_jax]
    found = []
    for number, (size, name) in enumerate(itertools.product(SIZES, names)):
        period = 5 if (number + size) % 3 else 1
        found.append(Planted(runtime, size, name, SHARES[number % len(SHARES)], number % size, period))
    return found
