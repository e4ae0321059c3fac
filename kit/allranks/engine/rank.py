"""An engine as a rank: it answers the requests of `allranks.protocol`, and the orders that come through its agent."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Iterable
from time import time_ns
from types import CodeType, TracebackType

import msgspec
from IPython import get_ipython

from allranks.agent.spawn import AgentProcess
from allranks.arrays import leaves
from allranks.arrays.digests import ReplicaDigests
from allranks.channel import CLOSED, LOOPBACK, LogForwarder, free_port, route_to
from allranks.credentials import Recipient
from allranks.engine import bootstrap, cells, gpus, ipython, recovery
from allranks.engine.debugger import Breakpoints
from allranks.engine.hash_seed import launcher_rank
from allranks.engine.inspector import Inspector
from allranks.engine.late_start import LateStart
from allranks.engine.requests import answers, method_for
from allranks.engine.streams import Streams, flush_output
from allranks.errors import AllranksError
from allranks.guard.voter import Voter
from allranks.log import be_verbose, logger, tolerate
from allranks.probes import frames
from allranks.probes.callsite.readings import Readings
from allranks.probes.delays import hooks as delay_hooks
from allranks.probes.delays.delays import Delays
from allranks.probes.delays.schedule import Moment
from allranks.probes.jax.private import backends, distributed, locations, versions
from allranks.probes.tracer import Tracer
from allranks.protocol import agent, engine
from allranks.protocol.engine import EngineRequest, Reply
from allranks.protocol.rank import OrderDone, StartRelay
from allranks.trace import privacy
from allranks.trace.entries import Frame, Return, Variables

_current: Rank | None = None


def handle(request: EngineRequest[Reply]) -> object:
    """What the notebook calls through ipyparallel. Returns the reply, or a `Failure`."""
    global _current
    is_survey = isinstance(request, engine.Survey)
    if is_survey and _current and _current.joined:
        return engine.Failure("These engines are already attached to a notebook. Run `%ranks stop` there first.")
    if is_survey and _current:
        _current.detach()  # an earlier attempt may have got no further than this
    if is_survey or _current is None:
        _current = Rank()
    method = method_for(request)
    try:
        return method(_current if method in vars(Rank).values() else _current.inspector, request)
    except AllranksError as error:
        return engine.Failure(str(error))
    except Exception as error:
        logger.debug("could not answer %s", type(request).__name__, exc_info=True)
        return engine.Failure(f"{type(error).__name__}: {error}")


def keep_variables_of(code: CodeType) -> None:
    """Let a verdict quote this function's variables, even if it returns without ever having communicated."""
    if _current:
        _current._readings.watch(code)


class Rank:
    """The state of an engine from the notebook's first request until it detaches."""

    def __init__(self) -> None:
        self.joined = False
        self._recipient = Recipient()
        self._shell = get_ipython()
        self._tracer = Tracer()
        # Not at detaching: a cell or thread may still be writing then, and the numbers could go to the user's files.
        recorder = self._tracer.recorder
        weakref.finalize(recorder, _close, recorder.fds.values()).atexit = False
        self._readings = Readings()
        self._digests = ReplicaDigests(self._tracer.own_values)
        self.inspector = Inspector(self._shell, self._tracer)
        self._breakpoints = Breakpoints(self._tracer)
        self._failure: TracebackType | None = None  # of the last cell
        self._stopped_at: tuple[Frame, ...] = ()
        self._gloo_ports: set[int] = set()
        self._detaching = threading.Lock()
        self._detached = False

    # Becoming a rank

    @answers(engine.Survey)
    def survey(self, request: engine.Survey) -> engine.EngineInfo:
        fixed = distributed.process() if "jax" in sys.modules else None
        if request.runtime == "mpi":
            mpi = self._tracer.load_mpi(cancellable=True)
            mpi.hook()
            fixed = mpi.world()
        address = route_to(request.notebook_host)
        return engine.EngineInfo(
            host=socket.gethostname(),
            pid=os.getpid(),
            fixed=fixed,
            launcher_rank=launcher_rank(),
            gpus=gpus.visible(),
            address=address,
            free_port=free_port(address),
            public_key=self._recipient.public_key,
        )

    @answers(engine.Join)
    def join(self, request: engine.Join) -> str:
        tracer, patches = self._tracer, self._tracer.patches
        request = msgspec.structs.replace(request, key=self._recipient.unseal(request.key))
        self.joined = True
        if request.verbose:  # ssh and attached engines do not inherit the notebook's environment
            be_verbose()
        privacy.use_key(request.key)
        tracer.recorder.identify(request.rank, request.size)
        self._start_agent(request)
        if request.owned:
            if os.path.isdir(request.folder):
                os.chdir(request.folder)
            bootstrap.unlink_shared_memory()
            if request.notebook[0] == LOOPBACK:
                bootstrap.keep_nccl_on_loopback()
        patches.on_import("jax", lambda: bootstrap.bind_gloo(patches, request.notebook[0]))
        patches.on_import("jax", bootstrap.hide_the_engine)
        devices = "MPI" if request.runtime == "mpi" else "not started"
        if request.for_script:
            LateStart(tracer, request).install()
        else:
            bootstrap.relax_timers()
            if request.runtime == "jax":
                bootstrap.initialize(patches, request)
                devices = self._start_backend()
        tracer.recorder.voter = Voter(request.arbiter, request.key, request.rank, request.board)
        tracer.install()
        self._readings.install(patches)
        tracer.sites.on_user_function = self._readings.watch
        if tracer.launches and request.runtime == "jax":
            tracer.launches.connected_anew(request.size)
        return devices

    def _start_agent(self, request: engine.Join) -> None:
        patches = self._tracer.patches
        engine_stderr = os.dup(2)
        streams = Streams(patches, self._shell, request.display_marker)
        keeper = None
        passed = [streams.stdout, streams.stderr]
        if "ALLRANKS_KEEPER" in os.environ:
            keeper = int(os.environ.pop("ALLRANKS_KEEPER"))
            passed.append(keeper)
        process = AgentProcess("allranks.agent.relay", self._tracer.recorder.fds, passed, engine_stderr)
        start = StartRelay(
            rank=request.rank,
            notebook=request.notebook,
            key=request.key,
            owned=request.owned,
            remote_profile_to_delete=_profile_folder(request.remote_profile_to_delete),
            stdout=streams.stdout,
            stderr=streams.stderr,
            keeper=keeper,
        )
        process.channel.send(start)
        _close([engine_stderr, *passed])
        patches.on_undo(process.stop_dumping_stacks)
        self._breakpoints.install(process.channel.send)
        ipython.show_help_and_errors(patches, self._shell)
        patches.set(logger, "handlers", [LogForwarder(process.channel, f"rank {request.rank}")])
        threading.Thread(target=self._read_orders, args=(process,), name="allranks orders", daemon=True).start()

    def _read_orders(self, process: AgentProcess) -> None:
        """Runs in a thread of its own, since the main one may be stuck."""
        with contextlib.suppress(*CLOSED):
            while True:
                order = process.channel.receive(agent.RankOrder)
                with tolerate(f"carry out {type(order).__name__}", Exception):
                    self._obey(order)
                # If the agent has gone, its last order may still be waiting to be read.
                with contextlib.suppress(*CLOSED):
                    process.channel.send(OrderDone(order.id))
        process.wait()

    def _obey(self, order: agent.RankOrder) -> None:
        match order:
            case agent.BreakConnections():
                recovery.break_connections(self._gloo_ports)
            case agent.ReadVariables():
                recorder = self._tracer.recorder
                readings = self._readings.read(order.questions, recorder.thread, self._shell.user_ns)
                recorder.note(Variables(order.cell, tuple(readings)))
            case agent.CompileAlone() if self._tracer.rendezvous:
                self._tracer.rendezvous.release(order.serial)
            case agent.DebuggerOrder():
                self._breakpoints.receive(order)
            case agent.Detach():
                self.detach()

    def _start_backend(self) -> str:
        before = recovery.listening_ports()
        devices = bootstrap.start_backend()
        self._gloo_ports = recovery.listening_ports() - before
        self._tracer.recorder.cell, self._tracer.recorder.guarded = 0, False  # what follows belongs to no cell
        bootstrap.make_first_contact()
        return devices

    @answers(engine.Leave)
    def leave(self, request: engine.Leave) -> None:
        self.detach()

    def detach(self) -> None:
        """Unhook the engine, and leave it running. The notebook and the agent may both ask for this."""
        with self._detaching:
            if self._detached:
                return
            self._detached, self.joined = True, False
            self._tracer.remove()
            if self._tracer.recorder.voter:
                self._tracer.recorder.voter.close()
            # Without these references the trace's files are closed, as soon as no thread uses them any more.
            del self._tracer, self.inspector, self._breakpoints
            self._failure = None
            gc.collect()

    # Cells

    @answers(engine.RunCell)
    def run_cell(self, request: engine.RunCell) -> engine.CellResult:
        delays = None if request.seed is None else delay_hooks.install(self._tracer, request.seed)
        result = self._run_cell(request, delays)
        return msgspec.structs.replace(result, delays=tuple(delays.made)) if delays else result

    def _run_cell(self, request: engine.RunCell, delays: Delays | None) -> engine.CellResult:
        tracer, name = self._tracer, request.begin.name
        self._forget_failure()
        if request.clear_caches:
            tracer.clear_caches()
        tracer.set_deep(request.deep)
        frames.register_source(name, request.source)
        tracer.recorder.source(name)
        ending: Return | None = None
        with contextlib.suppress(KeyboardInterrupt), cells.interruptible():
            tracer.begin(msgspec.structs.replace(request.begin, time=time_ns()))
            if not request.begin.is_script:
                self.inspector.baseline.take(request.source)
            if delays:
                delays.at(Moment.START, ())
            with self._breakpoints.enabled():
                error = cells.run(self._shell, request, after_reload=tracer.clear_caches)
            self._keep_failure(error)
            ending = tracer.returned(error)
            tracer.end()
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            return self._after_cell(compare=error is None and not request.begin.no_values)
        if ending is None:
            tracer.interrupted()
        return self._after_cell(compare=False)

    def _keep_failure(self, error: BaseException | None) -> None:
        self._failure = error.__traceback__ if error else None
        self.inspector.failing, self._stopped_at = cells.failing_variables(error), cells.failing_frames(error)
        if self._tracer.nans and self._tracer.nans.operands:
            self.inspector.failing["nan_inputs"] = self._tracer.nans.operands
        self._readings.cell_failed(error)

    def _forget_failure(self) -> None:
        self._failure, self._stopped_at, self.inspector.failing = None, (), {}
        self._readings.forget()

    def _after_cell(self, *, compare: bool) -> engine.CellResult:
        flush_output()
        process = distributed.process() if "jax" in sys.modules else None
        if process is None or process[1] == 1:
            return engine.CellResult(self._digests.changes({}, read=compare), False, self._stopped_at)
        locations_matter = False
        if backends.backend_is_up():
            locations_matter = versions.pairs_by_source_location(sys.modules["jax"].default_backend())
        changes = self._digests.changes(leaves.user_variables(self._shell), read=compare)
        return engine.CellResult(changes, locations_matter, self._stopped_at)

    @answers(engine.RunMagics)
    def run_magics(self, request: engine.RunMagics) -> None:
        ipython.run_line_magics(self._shell, request.lines)

    @answers(engine.HasFailed)
    def has_failed(self, request: engine.HasFailed) -> bool:
        return bool(self._stopped_at) and self._tracer.recorder.cell == request.cell

    @answers(engine.PostMortem)
    def post_mortem(self, request: engine.PostMortem) -> None:
        assert self._failure
        with contextlib.suppress(KeyboardInterrupt), cells.interruptible():
            self._breakpoints.post_mortem(self._failure)
        flush_output()

    # Recovery

    @answers(engine.ForgetRendezvous)
    def forget_rendezvous(self, request: engine.ForgetRendezvous) -> None:
        distributed.forget_rendezvous()

    @answers(engine.RebuildBackend)
    def rebuild_backend(self, request: engine.RebuildBackend) -> engine.Moved:
        launches, recorder = self._tracer.launches, self._tracer.recorder
        assert launches and recorder.identity
        launches.completions.abandon()
        launches.connected_anew(recorder.identity.size)
        if self._tracer.nans:
            self._tracer.nans.forget_backend()
        backends.drop_backends()
        if versions.pairs_by_source_location("cpu"):
            locations.salt_fingerprints(self._tracer.patches, request.salt)
        self._start_backend()
        self._forget_failure()
        move = recovery.Move()
        move.variables(self._shell.user_ns, list(leaves.user_variables(self._shell)))
        self._tracer.clear_caches()
        self._digests.changes(leaves.user_variables(self._shell), read=False)
        return engine.Moved(move.kept, move.lost)

    @answers(engine.ListCommunicators)
    def list_communicators(self, request: engine.ListCommunicators) -> list[int]:
        return self._tracer.mpi.communicators() if self._tracer.mpi else []

    @answers(engine.RenewCommunicators)
    def renew_communicators(self, request: engine.RenewCommunicators) -> None:
        if self._tracer.mpi:
            self._tracer.mpi.renew(request.groups, request.voting)

    @answers(engine.ReplayCollective)
    def replay_collective(self, call: engine.ReplayCollective) -> None:
        if self._tracer.mpi:
            self._tracer.mpi.replay(call.group, call.name, call.count, call.root, call.dtype, call.reduction)


def _close(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)


def _profile_folder(name: str) -> str:
    """The path of the engine's profile folder if it has this name, and so is ours. Otherwise empty."""
    profile = os.environ.get("IPP_PROFILE_DIR", "")
    if name and os.path.basename(profile) == name:
        return os.path.abspath(profile)
    return ""
