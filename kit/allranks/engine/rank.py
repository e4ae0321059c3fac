"""An engine as a rank: everything that the notebook can ask of it."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
import traceback
from time import time_ns
from typing import Any

from IPython import get_ipython

from allranks.agent.spawn import spawn
from allranks.arrays import inspection, leaves
from allranks.channel import free_port, route_to
from allranks.engine import bootstrap, cells, recovery
from allranks.engine.streams import Streams
from allranks.errors import AllranksError, Refused
from allranks.guard.voter import Voter
from allranks.probes import frames
from allranks.probes.execution import outcome
from allranks.probes.jax import jax_private
from allranks.probes.tracer import Tracer
from allranks.trace.entries import Begin, Return

_RANK_VARIABLES = ("SLURM_PROCID", "PMI_RANK", "PMIX_RANK")
_current: Rank | None = None


def call(method: str, arguments: dict[str, Any]) -> Any:
    global _current
    if method == "survey" and _current and _current.joined:
        raise AllranksError("These engines are already attached to a notebook. Run `%ranks stop` there first.")
    if method == "survey" or _current is None:
        _current = Rank()
    return getattr(_current, method)(**arguments)


class Rank:
    def __init__(self) -> None:
        self.joined = False
        self._shell = get_ipython()
        self._tracer = Tracer()
        self._replicas = inspection.Replicas()
        self._failing: dict[str, Any] = {}
        self._gloo_ports: set[int] = set()
        self._leaving = threading.Lock()

    # Becoming a rank

    def survey(self, runtime: str, home: str) -> dict[str, Any]:
        """What the notebook needs in order to number the ranks. `fixed` is a rank and size that are already set."""
        fixed = jax_private.process() if "jax" in sys.modules else None
        if runtime == "mpi":
            from allranks.probes.mpi.probe import MpiProbe

            self._tracer.mpi = MpiProbe(self._tracer, cancellable=True)
            self._tracer.mpi.hook()
            fixed = self._tracer.mpi.world()
        address = route_to(home)
        return {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "fixed": fixed,
            "hint": next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), 0),
            "gpus": os.environ.get("CUDA_VISIBLE_DEVICES", os.environ.get("ROCR_VISIBLE_DEVICES", "")),
            "address": address,
            "port": free_port(address),
        }

    def join(self, orders: dict[str, Any]) -> str:
        """Returns a description of the rank's devices."""
        tracer, patches = self._tracer, self._tracer.patches
        self.joined = True
        tracer.recorder.identify(orders["rank"], orders["size"])
        self._start_agent(orders)
        if orders["owned"]:
            os.chdir(orders["folder"] if os.path.isdir(orders["folder"]) else ".")
            bootstrap.unlink_shared_memory()
        bootstrap.relax_timers()
        patches.on_import("jax", lambda: bootstrap.bind_gloo(patches, orders["home"][0]))
        patches.on_import("jax", bootstrap.hide_the_engine)
        devices = "MPI"
        if orders["runtime"] == "jax":
            bootstrap.initialize(patches, orders)
            devices = self._start_backend()
        tracer.recorder.voter = Voter(orders["arbiter"], orders["key"], orders["rank"])
        tracer.install()
        if tracer.launches and orders["runtime"] == "jax":
            tracer.launches.connected_anew(orders["size"])
        return devices

    def _start_agent(self, orders: dict[str, Any]) -> None:
        patches = self._tracer.patches
        log = os.dup(2)
        engine_log = self._shell.kernel.log  # it would report each of our requests among the user's output
        patches.set(engine_log, "disabled", True)
        streams = Streams(patches, self._shell, orders["marker"])
        # tqdm.auto draws a widget where it finds this key.
        kernel_config = self._shell.config.pop("IPKernelApp", None)
        patches.on_undo(lambda: self._shell.config.update({"IPKernelApp": kernel_config} if kernel_config else {}))
        os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
        inbox, outbox = os.pipe()
        passed = {**streams.readers, "orders": outbox}
        if keeper := os.environ.pop("ALLRANKS_KEEPER", None):
            passed["keeper"] = int(keeper)
        profile = os.environ.get("IPP_PROFILE_DIR", "")
        litter = os.path.abspath(profile) if orders["litter"] and os.path.basename(profile) == orders["litter"] else ""
        self._agent = spawn(
            "allranks.agent.relay", self._tracer.recorder.fds | passed, orders | {"litter": litter}, log
        )
        for fd in (log, *passed.values()):
            os.close(fd)
        threading.Thread(target=self._obey_agent, args=(inbox,), name="allranks orders", daemon=True).start()

    def _obey_agent(self, inbox: int) -> None:
        """A thread of its own, since the main one may be stuck."""
        with open(inbox, "rb", buffering=0) as orders:
            while order := orders.read(1):
                recovery.break_connections(self._gloo_ports) if order == b"b" else self.leave()
        self._agent.communicate()

    def _start_backend(self) -> str:
        before = recovery.listening_ports()
        devices = bootstrap.start_backend()
        self._gloo_ports = recovery.listening_ports() - before
        self._tracer.recorder.cell, self._tracer.recorder.guarded = 0, False  # our own launch belongs to no cell
        bootstrap.make_first_contact()
        return devices

    def leave(self) -> None:
        """Unhook an attached engine, and leave it running."""
        with self._leaving:
            if self.joined:
                self.joined = False
                self._tracer.remove()

    # Cells

    def run_cell(
        self, begin: dict[str, Any], source: str, argv: list[str] | None, deep: bool, clear_caches: bool
    ) -> dict[str, Any]:
        tracer, name = self._tracer, begin["name"]
        self._failing = {}
        if clear_caches:
            tracer.clear_caches()
        tracer.set_deep(deep)
        frames.register_source(name, source)
        tracer.recorder.source(name)
        ending: Return | None = None
        with contextlib.suppress(KeyboardInterrupt), cells.interruptible():
            tracer.begin(Begin(time=time_ns(), **begin))
            error = cells.run(self._shell, source, name, argv)
            self._failing = cells.failing_variables(error)
            ending = outcome(begin["cell"], error)
            tracer.returned(ending)
            tracer.end()
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            return self._after_cell(read=error is None)
        if ending is None:
            tracer.recorder.note(Return(begin["cell"], time_ns(), stopped=True))
        return self._after_cell(read=False)

    def _after_cell(self, *, read: bool) -> dict[str, Any]:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        distributed = "jax" in sys.modules and (jax_private.process() or (0, 1))[1] > 1
        variables = leaves.user_variables(self._shell) if distributed else {}
        locations_matter = (
            distributed
            and jax_private.backend_is_up()
            and jax_private.pairs_by_source_location(sys.modules["jax"].default_backend())
        )
        return {**self._replicas.changes(variables, read=read), "locations_matter": locations_matter}

    # Looking at variables

    def _leaves(self, expression: str) -> dict[str, Any]:
        if not expression:
            return dict(leaves.walk(leaves.user_variables(self._shell) | self._failing, arrays_only=True))
        return dict(leaves.walk(leaves.named_parts(expression, self._evaluate(expression)), arrays_only=False))

    def _evaluate(self, expression: str) -> Any:
        try:
            with self._tracer.looking(), cells.interruptible():
                return eval(expression, self._shell.user_ns | self._failing)
        except Refused:
            raise AllranksError(
                "This expression needs a collective. Compute it in an %%allranks cell, then look."
            ) from None
        except (Exception, KeyboardInterrupt) as error:
            raise AllranksError(traceback.format_exception_only(error)[-1].strip()) from None

    def shapes(self, expression: str) -> dict[str, dict[str, str]]:
        return {path: inspection.describe(leaf) for path, leaf in self._leaves(expression).items()}

    def summaries(self, expression: str) -> dict[str, dict[str, Any]]:
        return {path: inspection.summarise(leaf) for path, leaf in self._leaves(expression).items()}

    def values(self, expression: str, path: str) -> Any:
        return inspection.local_values(self._leaves(expression)[path])

    def shard(self, path: str, index: leaves.Index) -> Any:
        return leaves.portable(leaves.shards(self._leaves("")[path])[index])

    def parts(self, expression: str) -> Any:
        return inspection.as_parts(self._evaluate(expression))

    def assign(self, name: str, value: Any) -> None:
        self._shell.user_ns[name] = value

    # Recovery

    def forget_rendezvous(self) -> None:
        jax_private.forget_rendezvous()

    def rebuild(self, salt: str) -> dict[str, Any]:
        """Start a new CPU backend, and move the variables to it."""
        launches, recorder = self._tracer.launches, self._tracer.recorder
        assert launches and recorder.identity
        launches.completions.abandon()
        launches.connected_anew(recorder.identity.size)
        jax_private.drop_backends()
        if jax_private.pairs_by_source_location("cpu"):
            jax_private.salt_fingerprints(self._tracer.patches, salt)
        self._start_backend()
        move, self._failing = recovery.Move(), {}
        move.variables(self._shell.user_ns, list(leaves.user_variables(self._shell)))
        self._tracer.clear_caches()
        self._replicas.changes(leaves.user_variables(self._shell), read=False)
        return {"kept": move.kept, "lost": move.lost}

    def communicators(self) -> list[int]:
        return self._tracer.mpi.communicators() if self._tracer.mpi else []

    def renew(self, communicators: list[int]) -> None:
        if self._tracer.mpi:
            self._tracer.mpi.renew(communicators)

    def replay(self, call: dict[str, Any]) -> None:
        if self._tracer.mpi:
            self._tracer.mpi.replay(**call)
