"""The kit inside a process of a recorded job."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from allranks.protocol import agent
from allranks.protocol.channel import CLOSED
from allranks.protocol.rank import RECORDED_CELL, Flush, StartRecording
from allranks.rank.probes import frames
from allranks.rank.probes.patching import Patches
from allranks.rank.rank import Rank
from allranks.rank.record.key_values import KeyValueRelay
from allranks.rank.record.launcher import find_launcher, is_pool_worker, launch_id, new_run_name
from allranks.rank.record.main_thread import MainThreadRole
from allranks.rank.record.options import RecordOptions
from allranks.rank.record.outcomes import watch_script
from allranks.rank.record.pickled import store_pickled_sources
from allranks.rank.record.startup import Startup
from allranks.rank.record.stderr import StderrDetour
from allranks.rank.script.backend_start import BackendStart
from allranks.rank.script.children import Children
from allranks.rank.script.ending import ScriptEnding
from allranks.rank.variables.history import HistoryWriter
from allranks.trace.entries.cells import Begin, Problem
from allranks.trace.entries.process import MPI_FINALIZE
from allranks.verbose import tolerate

_FLUSH_SECONDS = 10
_UNASKED_FLUSH_SECONDS = 0.5  # in which the agent notices by itself that there is something to write


@contextlib.contextmanager
def going_on_untraced() -> Iterator[None]:
    """Let the program run though its recording cannot start, as where no further process or file is allowed."""
    try:
        yield
    except (OSError, ValueError) as error:
        print(f"allranks: cannot record this process, which runs without a trace: {error}", file=sys.stderr)


class RecordedRank(Rank):
    """A rank of a job that the user's own launcher started. Its program must not notice the kit.

    So it starts no thread and copies no variable until the program has peers.
    """

    def __init__(self, options: RecordOptions) -> None:
        super().__init__()
        checks = options.checks
        assert checks.timeout is not None
        self.options = options
        self._history = HistoryWriter()
        self._stderr = StderrDetour()
        self._key_values = KeyValueRelay(self._tracer.patches)
        self._flushed = threading.Event()
        self._disguise = Patches()
        self._has_peers = False
        self.is_fork = False
        self._began_in_program = False

        launcher, launch = find_launcher(), launch_id()
        self._launcher = launcher
        start = StartRecording(
            out=options.out,
            timeout=checks.timeout,
            abort=options.abort,
            abort_on=options.abort_on,
            fallback_run=new_run_name(),
            launch=launch,
            launcher=launcher,
            is_pool_worker=is_pool_worker(),
            stderr=self._stderr.reader,
            history=self._history.fd,
            key_values=self._key_values.agents_end.fileno(),
        )
        fds = [fd for fd in (start.stderr, start.history, start.key_values) if fd is not None]
        self._start_agent("allranks.agent.to_storage.agent", start, fds)
        self._key_values.agents_end.close()
        if self._agent.handles_faults:
            self._hide_faulthandler()
        self._startup = Startup(
            self._tracer, launcher, launch, before_joining=self._before_joining, on_peers=self._on_peers
        )
        self._ending = ending = _RecordedEnding(self)
        self._main_thread = MainThreadRole(self._tracer, self._history, self._keep_failure, ending.script_returned)

    def begin(self) -> None:
        """Install the probes, and begin the trace of the program in `sys.argv`."""
        checks = self.options.checks
        self._startup.catch_up()
        self._tracer.install()
        self._startup.install()
        BackendStart(self._tracer, self._launcher).install()
        Children(self._tracer).install()
        store_pickled_sources(self._tracer.patches, self._tracer.recorder)
        self._ending.install(program_runs=self._began_in_program)
        self._tracer.set_deep(checks.deep)
        os.register_at_fork(after_in_child=self._after_fork)
        name = os.path.basename(sys.argv[0])
        self._tracer.begin(Begin(RECORDED_CELL, time.time_ns(), name, recorded=True), checks)

    def begin_in_running_program(self) -> None:
        """Like `begin`, where it is the program that calls us, and not we that call it."""
        self._began_in_program = True
        self.begin()
        for frame in frames.current():  # so that the agent knows these for the user's, if pickled or installed
            self._tracer.recorder.source(frame.file)
        watch_script(self._tracer.patches, self.script_returned)
        self._main_thread.give_to_this_thread()

    def follow_this_thread(self) -> None:
        """Count the calling thread as the main one from now on."""
        self._main_thread.give_to_this_thread()

    def remove_probes(self) -> None:
        """Make room in a forked child for a recording of its own."""
        self._tracer.patches.undo()

    def script_returned(self, error: BaseException | None) -> None:
        self._main_thread.script_returned(error)

    def _keep_failure(self, error: BaseException | None) -> None:
        if self._has_peers:
            with tolerate("keep the variables of a failure", Exception):
                self.variables.keep_failure(error)
                self.variables.release_objects()

    def _hide_faulthandler(self) -> None:
        """Say that it is off. A program that finds it on does not enable it, and would lose its crash's traceback."""

        def enable(*args: Any, **kwargs: Any) -> None:
            self._disguise.undo()
            original(*args, **kwargs)

        original = self._disguise.wrap(faulthandler, "enable", enable)
        self._disguise.wrap(faulthandler, "is_enabled", lambda: False)

    # Joining a job

    def _before_joining(self) -> None:
        """Let the agent see the runtime's own error output from now on."""
        if self.is_fork:
            text = "A forked child of the recorded process joined a job, and is not traced. Record each rank itself."
            self._tracer.recorder.status.add_anyway(Problem(text, gap=True))
        elif self._stderr.can_divert and self._agent.is_open:
            with tolerate("pass stderr through the agent", OSError, RuntimeError):
                self._start_taking_orders()  # that thread takes over if the agent dies
                self._stderr.divert()

    def _on_peers(self) -> None:
        """Prepare to say why the ranks diverged."""
        if self.is_fork:
            return
        with tolerate("serve the key-value store", RuntimeError):
            self._key_values.start()
        if self._has_peers:
            return
        self._has_peers = True
        self._follow_returns()
        if self._began_in_program:
            self._ending.await_end()
        self._tracer.sites.before_call = self._history.before_call
        with tolerate("start the thread for orders", RuntimeError):
            self._start_taking_orders()

    def _after_fork(self) -> None:
        """Leave the agent to the parent. A child's crash is not the rank's."""
        super()._after_fork()
        self.is_fork, self._has_peers = True, False
        self._tracer.sites.before_call = None
        self.variables.stop()
        self._agent.close()
        self._stderr.close()
        self._key_values.close()
        if not faulthandler.is_enabled():
            faulthandler.disable()
        self._disguise.undo()

    # The agent

    def _obey(self, order: agent.RankOrder) -> None:
        if isinstance(order, agent.Flushed):
            self._flushed.set()
        else:
            super()._obey(order)

    def _after_last_order(self) -> None:
        self._flushed.set()
        if self._agent.is_open:  # so it is the agent that has gone
            self._stderr.take_over()

    def flush(self) -> None:
        """Wait until the agent has written the trace. A scheduler kills the agent as soon as its rank has gone."""
        self._stderr.restore()
        if not self._agent.is_open:
            time.sleep(_UNASKED_FLUSH_SECONDS)
            return
        self._ask_for(Flush())

    def await_last_look(self) -> None:
        """Let the agents compare the ranks once more, and tell what they find, while JAX's store is still there."""
        if self._has_peers and self._agent.is_open:
            self._ask_for(Flush(is_last=False))

    def _ask_for(self, flush: Flush) -> None:
        self._flushed.clear()
        with tolerate("have the agent write the trace", *CLOSED):
            self._agent.channel.send(flush)
            if self._takes_orders:
                self._flushed.wait(_FLUSH_SECONDS)
                return
            while order := self._agent.next_order(_FLUSH_SECONDS):
                if isinstance(order, agent.Flushed):  # orders that no thread has taken come first
                    return

    def answer_in_advance(self) -> None:
        """Answer all that could be asked. In MPI_Finalize a rank waits for its peers, but runs no Python."""
        if self._has_peers:
            with tolerate("answer before MPI_Finalize", Exception):
                self._write_answers(RECORDED_CELL, None)

    def leave(self) -> None:
        """Let go of the program's objects and of the agent, as the last thing that we do in this process."""
        self.variables.stop()  # or the script's open files would never be flushed
        self.flush()
        self._agent.close()
        self._key_values.close()

    @property
    def shutdown_seconds(self) -> float | None:
        return self._startup.shutdown_seconds


class _RecordedEnding(ScriptEnding):
    """The end of a recorded process, whose trace must be stored before it goes."""

    def __init__(self, rank: RecordedRank) -> None:
        super().__init__(rank._tracer)
        self._rank = rank

    @property
    def _shutdown_seconds(self) -> float | None:
        return self._rank.shutdown_seconds

    def _flush(self) -> None:
        self._rank.flush()

    def _before_jax_shutdown(self) -> None:
        self._rank.await_last_look()

    def _before_mpi_finalize(self) -> None:
        self._rank.answer_in_advance()

    def _after_exit_hooks(self) -> None:
        self._no_more_calls()
        if self._tracer.mpi:
            self._tracer.mpi.stop_tracing()
        if _mpi4py_will_finalize():
            self._before_mpi_finalize()
            self._reach(MPI_FINALIZE)
        else:
            self._reach("")
        self._rank.leave()


def _mpi4py_will_finalize() -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None:
        return False
    return mpi.Is_initialized() and not mpi.Is_finalized()
