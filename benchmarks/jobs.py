"""One workload, run by plain processes and by allranks in turn. Whichever is not being measured is suspended."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

from allranks.cluster.start.options import Options
from allranks.protocol.channel import LOOPBACK, free_port
from tests.ranks import Ranks
from tests.recording.jobs import INITIALIZE, kill

# A suspended job misses its heartbeats.
PATIENT = INITIALIZE.removesuffix(")") + ", heartbeat_timeout_seconds=3600)"

# Rank 0 answers on stderr, since MPI4JAX_DEBUG fills stdout.
SERVE = {
    "jax": "for line in sys.stdin: print('=', eval(line), file=sys.stderr, flush=True)",
    "mpi": "import sys\nwhile line := comm.bcast(sys.stdin.readline() if comm.rank == 0 else None):\n"
    "    result = eval(line)\n    if comm.rank == 0: print('=', result, file=sys.stderr, flush=True)",
}


class Suspendable:
    def suspend(self):
        for process in self.family:
            process.suspend()

    @contextlib.contextmanager
    def running(self):
        for process in self.family:
            process.resume()
        yield
        self.suspend()


class Plain(Suspendable):
    def __init__(self, workload, runtime="jax", env=()):
        address = f"{LOOPBACK}:{free_port(LOOPBACK)}"
        script = [sys.executable, "-c", "\n".join([PATIENT * (runtime == "jax"), workload, SERVE[runtime]])]
        mpiexec = [str(Path(sys.executable).with_name("mpiexec")), "-iface", "lo", "-n", "2"]
        commands = [[*script, address, "2", str(rank)] for rank in range(2)] if runtime == "jax" else [mpiexec + script]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        self.jobs = [subprocess.Popen(c, env=os.environ | dict(env), text=True, **pipes) for c in commands]
        self.family = []
        self.measure("0")
        self.family = [
            p for job in self.jobs for p in [psutil.Process(job.pid), *psutil.Process(job.pid).children(True)]
        ]
        self.suspend()

    def measure(self, expression):
        with self.running():
            for job in self.jobs:
                print(expression, file=job.stdin, flush=True)
            answers = [next(line for line in job.stderr if line.startswith("= ")) for job in self.jobs]
            return float(answers[0][2:])

    def close(self):
        kill(self.jobs)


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
            result = self.ranks.pull("_result")
            return result[0] if isinstance(result, dict) else result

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
