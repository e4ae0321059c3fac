"""Run the user's script in this process, unchanged, under the probes."""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path

from allranks.protocol.checks import Checks
from allranks.protocol.rank import StartRecording
from allranks.rank.probes.execution import execute
from allranks.rank.probes.shadowing import standard_library
from allranks.rank.probes.tracer import Tracer
from allranks.rank.record.ending import RecordedEnding
from allranks.rank.record.keeper import fork_under_keeper
from allranks.rank.record.launcher import find_launcher, launch_id, new_run_name
from allranks.rank.record.link import AgentLink
from allranks.rank.record.startup import Startup
from allranks.rank.script.descriptors import high_descriptors
from allranks.rank.script.program import prepare, raise_as_python_would
from allranks.trace.entries import Begin, Problem


def record(argv: list[str], checks: Checks, *, is_module: bool, out: Path, abort: bool) -> int:
    assert checks.timeout is not None
    program = prepare(argv, is_module=is_module)
    recording = None
    try:
        with high_descriptors(), standard_library():
            recording = _Recording(out, checks.timeout, abort)
    except (OSError, ValueError) as error:
        print(f"allranks: cannot record this process, which runs without a trace: {error}", file=sys.stderr)
    if recording:
        name = os.path.basename(argv[0])
        recording.begin(Begin(1, time.time_ns(), name, recorded=True), checks)
    failure = execute(program)
    if recording:
        recording.ending.script_returned(failure)
    if failure:
        raise_as_python_would(failure)
    return 0


class _Recording:
    """The probes and the agent of this process."""

    def __init__(self, out: Path, timeout: float, abort: bool) -> None:
        keeper = fork_under_keeper() if os.getpid() == 1 else None
        launcher, launch = find_launcher(), launch_id()
        options = StartRecording(str(out.absolute()), timeout, abort, new_run_name(), launch, launcher, None, keeper)
        self._tracer = Tracer()
        self._agent = AgentLink(self._tracer.recorder, options)
        self._startup = Startup(self._tracer, launcher, launch, self._before_joining)
        self.ending = RecordedEnding(self._tracer, self._agent, self._startup)
        self._is_fork = False

    def begin(self, entry: Begin, checks: Checks) -> None:
        self._tracer.install()
        self._startup.install()
        self.ending.install()
        self._tracer.set_deep(checks.deep)
        os.register_at_fork(after_in_child=self._after_fork)
        self._tracer.begin(entry, checks)

    def _before_joining(self) -> None:
        if not self._is_fork:
            self._agent.share_stderr()
            return
        text = "A forked child of the recorded process joined a job, and is not traced. Record each rank itself."
        self._tracer.recorder.status.add_anyway(Problem(text, gap=True))

    def _after_fork(self) -> None:
        self._is_fork = True
        self._tracer.recorder.detach()
        self._agent.leave_to_parent()
        if self._tracer.mpi:
            self._tracer.mpi.stop_tracing()
