"""One workload, run by plain processes and by allranks in turn. Whichever is not being measured is suspended."""

import ast
import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from allranks.cluster.start.options import Options
from allranks.protocol.channel import LOOPBACK, free_port
from benchmarks.measuring import AWAIT_COORDINATOR
from tests.ranks import ALLRANKS, Ranks, eventually
from tests.recording.jobs import INITIALIZE, has_ended, kill, mpiexec, processes

# A suspended job misses its heartbeats.
PATIENT = INITIALIZE.removesuffix(")") + ", heartbeat_timeout_seconds=3600)"

# Where ranks fill all cores, the scheduler swamps what is to be measured. It may put both on one core. And when gloo's
# I/O thread preempts the thread that holds its lock, it spins for up to 4 ms, until any other wake-up ends that.
# So `bound` measures with each rank on its own cores, and in batch threads, which preempt nobody.
BINDING = """
import contextlib, os

def schedule(cores, policy):
    for thread in map(int, os.listdir("/proc/self/task")):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread, cores)
            os.sched_setscheduler(thread, policy, os.sched_param(0))

def bound(measure):
    cores = sorted(os.sched_getaffinity(0))
    schedule(cores[jax.process_index() :: jax.process_count()], os.SCHED_BATCH)
    result = measure()
    schedule(cores, os.SCHED_OTHER)
    return result
"""

# The kit spends a share of the time that passes on copying variables. The other jobs' turns must not count.
WITHOUT_SAVINGS = """
import gc, time

allowances = [each for each in gc.get_objects() if type(each).__name__ == "TimeAllowance"]
paused_at = time.monotonic()

def next_turn(measure, *arguments):
    global paused_at
    for allowance in allowances:
        allowance.due += time.monotonic() - paused_at
    result = measure(*arguments)
    paused_at = time.monotonic()
    return result
"""

# Rank 0 answers on stderr, since MPI4JAX_DEBUG fills stdout.
SERVE = {
    "jax": "for line in sys.stdin: print('=', eval(line), file=sys.stderr, flush=True)",
    "mpi": "import sys\nwhile line := comm.bcast(sys.stdin.readline() if comm.rank == 0 else None):\n"
    "    result = eval(line)\n    if comm.rank == 0: print('=', result, file=sys.stderr, flush=True)",
}


def bound(expression):
    """The same measurement on bound ranks, for a workload that includes `BINDING`."""
    return f"bound(lambda: {expression})"


class Suspendable:
    def suspend(self):
        for process in reversed(self.family):
            process.suspend()

    @contextlib.contextmanager
    def running(self):
        for process in self.family:
            process.resume()
        yield
        self.suspend()


class Plain(Suspendable):
    """Ranks that run the workload as a script, and then evaluate whatever they are asked to `measure`."""

    starter = (sys.executable,)

    def __init__(self, workload, runtime="jax", env=(), size=2):
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name).resolve()
        script = f"{workload}\n{SERVE[runtime]}"
        commands = [[*mpiexec(size), *self.starter, "job.py"]]
        if runtime == "jax":
            script, address = f"{AWAIT_COORDINATOR}{PATIENT}\n{script}", f"{LOOPBACK}:{free_port(LOOPBACK)}"
            commands = [[*self.starter, "job.py", address, str(size), str(rank)] for rank in range(size)]
        (self.folder / "job.py").write_text(script)
        variables = os.environ | dict(env)
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        self.jobs = [subprocess.Popen(each, cwd=self.folder, env=variables, text=True, **pipes) for each in commands]
        self.family = []
        self.measure("0")
        # Agents come last, so that none ever sees its rank suspended.
        self.family = sorted(processes(self.folder, ""), key=lambda each: "allranks.agent" in str(each.info["cmdline"]))
        self.suspend()

    def measure(self, expression):
        """Return rank 0's value of an expression, which must be made of Python's own numbers."""
        with self.running():
            for job in self.jobs:
                print(expression, file=job.stdin, flush=True)
            answers = [_answer_of(job) for job in self.jobs]
        return answers[0]

    def finish(self):
        """Let the script end by itself."""
        for process in self.family:
            process.resume()
        self.family = []
        for job in self.jobs:
            job.stdin.close()
        for job in self.jobs:
            assert job.wait() == 0, job.stderr.read()

    def close(self):
        for process in self.family:
            process.kill()
        kill(self.jobs)
        eventually(lambda: has_ended(self.folder))
        self._scratch.cleanup()


class Recorded(Plain):
    """The same under `allranks record`. The agents are suspended with their ranks, so their work counts too."""

    starter = (ALLRANKS, "record", "--out", "trace", "--timeout", "3600")


class RecordedWithNumbers(Plain):
    starter = (*Recorded.starter, "--numbers")


def _answer_of(job):
    lines = []
    for line in job.stderr:
        if line.startswith("= "):
            return ast.literal_eval(line[2:])
        lines.append(line)
    raise RuntimeError(f"A rank has ended:\n{''.join(lines)}")


class Traced(Suspendable):
    def __init__(self, workload, runtime="jax", env=()):
        others = set(psutil.Process().children(recursive=True))
        self.ranks = Ranks(Options(2, runtime, env=dict(env)))
        self.ranks.healthy(workload)
        self.family = sorted(set(psutil.Process().children(recursive=True)) - others, key=lambda process: process.pid)
        # An agent that fell silent would count as an unreachable host, so the agents stay up while their ranks pause.
        self.family = [
            p for p in self.family if not {"allranks.agent.to_cluster", "allranks.engine"} & set(p.cmdline())
        ]
        self.suspend()

    def measure(self, expression, **options):
        with self.running():
            self.ranks.healthy(f"_result = {expression}", **options)
            answers = self.ranks.pull("repr(_result)")
        if isinstance(answers, dict):  # by rank, since they differ
            answers = answers[0]
        return ast.literal_eval(answers)

    def close(self):
        for process in self.family:
            process.resume()
        self.ranks.session.stop()


def variants(plain, traced, expression):
    return {
        "untraced": lambda: plain.measure(expression),
        "traced": lambda: traced.measure(expression, guard=False),
        "with the guard": lambda: traced.measure(expression, guard=True),
    }
