"""What every rank has, by whichever way it was started: a tracer, an agent, and a thread that takes orders."""

from __future__ import annotations

import _thread
import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import ClassVar

from allranks.protocol import agent
from allranks.protocol.channel import CLOSED
from allranks.protocol.message import WireMessage
from allranks.protocol.rank import OrderDone
from allranks.rank.agent_link import AgentLink
from allranks.rank.probes.tracer import Tracer
from allranks.rank.variables.reader import VariableReader
from allranks.source.names import NOT_THE_USERS
from allranks.trace.entries.variables import Question, Variables
from allranks.verbose import tolerate

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


def start_unseen_thread(action: Callable[[], None]) -> None:
    """Start a thread that takes no signals, and that `threading` does not list."""
    # The thread inherits this mask. A program that blocks a signal, to wait for it, must not lose it to us.
    blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
    try:
        _thread.start_new_thread(action, ())  # a program may join every thread that it can see
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)


class Rank:
    """The kit inside the user's process. Its subclasses add how its code is run.

    It imports neither NumPy nor JAX ahead of the user's code, which must be free to configure them.
    """

    of_this_process: ClassVar[Rank | None] = None
    _agent: AgentLink  # from `_start_agent` on

    def __init__(self) -> None:
        self._tracer = Tracer()
        self.variables = VariableReader()
        self._takes_orders = False

    def _start_agent(
        self,
        module: str,
        start: WireMessage,
        fds: Iterable[int],
        *,
        stderr: int | None = None,
        detached: bool = True,
    ) -> None:
        """Start the agent, and send it its `start` message. `AgentLink` explains the other arguments."""
        recorder = self._tracer.recorder
        self._agent = AgentLink(module, recorder.fds, fds, stderr=stderr, detached=detached)
        self._agent.channel.send(start)
        recorder.tables.holder = recorder.status.holder = self._agent.pid
        Rank.of_this_process = self

    def _follow_returns(self) -> None:
        """From now on, keep the variables of each function that communicates for after its return."""
        self.variables.install(self._tracer.patches)
        self._tracer.sites.on_user_function = self.variables.watch

    def _global_variables(self) -> Mapping[str, object]:
        """Return the user's global variables. By default they are those of the script."""
        namespace = dict(vars(sys.modules["__main__"]))
        return {name: value for name, value in namespace.items() if not NOT_THE_USERS.fullmatch(name)}

    def _after_fork(self) -> None:
        """Stop tracing in a forked child. What it does is not the rank's doing."""
        self._tracer.recorder.detach()
        if self._tracer.mpi:
            self._tracer.mpi.stop_tracing()

    # Orders

    def _start_taking_orders(self) -> None:
        """Start a thread for them, since the main one may be stuck. Later calls do nothing."""
        if self._takes_orders:
            return
        start_unseen_thread(self._take_orders)
        self._takes_orders = True

    def _take_orders(self) -> None:
        while order := self._agent.next_order():
            self._carry_out(order)
        self._after_last_order()

    def _carry_out(self, order: agent.RankOrder) -> None:
        with tolerate(f"carry out {type(order).__name__}", Exception):
            self._obey(order)
        # If the agent has gone, its last order may still be waiting to be read.
        with contextlib.suppress(*CLOSED):
            if self._agent.is_open:
                self._agent.channel.send(OrderDone(order.id))

    def _obey(self, order: agent.RankOrder) -> None:
        """Do what an order says. Subclasses handle their own kinds, and pass on the rest."""
        if isinstance(order, agent.ReadVariables):
            self._write_answers(order.cell, order.questions)

    def _write_answers(self, cell: int, questions: tuple[Question, ...] | None) -> None:
        """Add the answers to the trace. Without questions, answer all that could be asked."""
        recorder = self._tracer.recorder
        readings = self.variables.read(questions, recorder.thread, self._global_variables())
        if questions is None:
            recorder.note(Variables(cell, tuple(readings), unasked=True))
        else:
            recorder.note(Variables(cell, tuple(readings), read_at=time.time_ns()))

    def _after_last_order(self) -> None:
        """Runs in the thread for orders, once the agent has gone or the link was closed."""
