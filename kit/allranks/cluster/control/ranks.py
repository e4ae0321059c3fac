"""The live ranks of a cluster, and the three ways to reach them: engines, agents and the arbiter."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any

from allranks.channel import LOOPBACK, route_to
from allranks.cluster.control.agents import Agents
from allranks.cluster.control.engines import Engines, connection_of, result_of
from allranks.cluster.launch.hub_handle import HubHandle
from allranks.cluster.launch.options import Options
from allranks.cluster.output.output import Output
from allranks.errors import AllranksError
from allranks.guard.voter import Voter
from allranks.trace.ranges import label, subject

Progress = Callable[[str], None]


class Ranks:
    def __init__(self, options: Options, progress: Progress) -> None:
        self.options = options
        self.marker = f"\x1e{secrets.token_hex(8)}"  # begins a display in a rank's stdout
        self.running: dict[int, Future[Any]] = {}  # each rank's latest cell
        self.output: Output | None = None
        self._between_cells: list[tuple[int, bytes, bytes]] = []
        self._cleanup = contextlib.ExitStack()
        try:
            self._start(progress)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self._cleanup.close()

    # Starting

    def _start(self, progress: Progress) -> None:
        options, attached = self.options, self.options.attach is not None
        progress("starting the controller")
        place = _place_of(connection_of(options.attach)) if options.attach is not None else {}
        self.hub = HubHandle(options, place.get("bind", ""))
        self._cleanup.callback(self.hub.stop)
        import ipyparallel  # noqa: F401 (slow, so it loads while the hub starts)

        while (message := self.hub.hear(1)) is None:
            pass
        place |= message
        self._engines = Engines(place["connection"])
        self._cleanup.callback(self._engines.close)
        while not attached and (up := len(self._engines.ids)) < options.n:
            progress(f"{up} of {options.n} engines are up")
            self.hub.hear(0.02)
        self._ids = dict(enumerate(self._engines.ids))
        if not self._ids:
            raise AllranksError("That cluster has no engines. Start them, and wait until they have registered.")
        self.size = len(self._ids)
        self.agents = Agents(self.size, place["bind"], self.hub.key, self._on_output)
        self._cleanup.callback(self.agents.close)
        progress("connecting the ranks")
        self._number(self.call("survey", runtime=options.runtime, home=place["address"]))
        self._join(place)
        self.arbiter = Voter(
            (LOOPBACK if place["bind"] == "0.0.0.0" else place["bind"], place["arbiter"]), self.hub.key
        )
        self._cleanup.callback(self.arbiter.close)
        if attached:
            self._cleanup.callback(self._leave)
        self.hub.started()

    def _number(self, surveys: dict[int, dict[str, Any]]) -> None:
        """A rank is what JAX or MPI says it is, never an engine's id."""
        fixed = [tuple(survey["fixed"] or ()) for survey in surveys.values()]
        if any(fixed) and sorted(fixed) != [(rank, self.size) for rank in range(self.size)]:
            raise AllranksError(
                f"The {self.size} engines are not the ranks of one job: they report (rank, size) {fixed[:8]}. "
                "With MPI, check that mpiexec and mpi4py belong to the same MPI, and that srun has the right --mpi."
            )
        order = sorted(surveys, key=lambda i: [surveys[i][key] or 0 for key in ("fixed", "hint", "host", "pid")])
        self._ids = {rank: self._ids[index] for rank, index in enumerate(order)}
        self.surveys = {rank: surveys[index] for rank, index in enumerate(order)}

    def _join(self, place: dict[str, Any]) -> None:
        options, first = self.options, self.surveys[0]
        # Attached engines outlive us, so there rank 0 hosts the coordinator, as in plain JAX.
        coordinator = place.get("coordinator") or f"{first['address']}:{first['port']}"
        common = {
            "size": self.size,
            "runtime": options.runtime,
            "devices": options.devices,
            "owned": options.attach is None,
            "key": self.hub.key,
            "home": (place["address"], self.agents.port),
            "arbiter": (place["address"], place["arbiter"]),
            "coordinator": coordinator,
            "marker": self.marker,
            "folder": os.getcwd(),
            "litter": self.hub.scratch.name if place.get("ssh") else "",
        }
        slots: Counter[tuple[str, str]] = Counter()
        futures = {}
        for rank, survey in self.surveys.items():
            neighbours = survey["host"], survey["gpus"]  # ranks that see the same GPUs share them out
            futures[rank] = self.submit(rank, "join", orders={**common, "rank": rank, "slot": slots[neighbours]})
            slots[neighbours] += 1
        self.devices: dict[int, str] = self.gather(futures)
        deadline = time.monotonic() + 60
        while self.agents.connected < self.size:
            if time.monotonic() > deadline:
                raise AllranksError(
                    f"The ranks cannot reach {place['address']}:{self.agents.port}. Check the firewall."
                )
            time.sleep(0.005)

    def _leave(self) -> None:
        wait([self.submit(rank, "leave") for rank in self.free], timeout=5)

    # Calling

    @property
    def everyone(self) -> range:
        return range(self.size)

    @property
    def free(self) -> list[int]:
        """The ranks that can answer now."""
        unable = self.agents.dead | self.agents.silent | {r for r, future in self.running.items() if not future.done()}
        return [rank for rank in self.everyone if rank not in unable]

    def submit(self, rank: int, method: str, /, **arguments: Any) -> Future[Any]:
        return self._engines.submit(self._ids[rank], method, **arguments)

    def call(self, method: str, ranks: Iterable[int] | None = None, /, **arguments: Any) -> dict[int, Any]:
        return self.gather(
            {r: self.submit(r, method, **arguments) for r in (self.everyone if ranks is None else ranks)}
        )

    def gather(self, futures: Mapping[int, Future[Any]], seconds: float | None = None) -> dict[int, Any]:
        """Fails as soon as one rank does, since the others may be waiting for it."""
        deadline = time.monotonic() + (seconds or float("inf"))
        while True:
            pending = wait(futures.values(), timeout=0.2, return_when=FIRST_EXCEPTION).not_done
            results = {rank: result_of(future) for rank, future in futures.items() if future.done()}
            if not pending:
                return results
            self.hub.hear(0)
            late = futures.keys() - results.keys()
            if gone := late & (self.agents.dead | self.agents.silent):
                said = b"".join(stderr for _, _, stderr in self._between_cells)[-1500:].decode(errors="replace")
                raise AllranksError(
                    f"{subject(gone, 'has', 'have')} died or stopped. Run `%ranks restart`.\n{said}".strip()
                )
            if time.monotonic() > deadline:
                raise AllranksError(f"There was no answer from {label(late)}. Run `%ranks restart`.")

    # Output

    def direct_output(self, output: Output | None) -> None:
        """What ranks print between cells is shown with the next one."""
        self.output = output
        while output and self._between_cells:
            output.add(*self._between_cells.pop(0))

    def _on_output(self, rank: int, stdout: bytes, stderr: bytes) -> None:
        if output := self.output:
            output.add(rank, stdout, stderr)
        else:
            self._between_cells = [*self._between_cells[-200:], (rank, stdout[-20_000:], stderr[-20_000:])]


def _place_of(connection: dict[str, Any]) -> dict[str, Any]:
    """Where attached engines can reach this process: wherever it reaches their controller from."""
    interface = connection["interface"].partition("://")[2]
    controller = connection["location"] if interface in ("*", "0.0.0.0") else interface
    try:
        address = route_to(controller)
    except OSError as error:
        raise AllranksError(f"Cannot reach the controller's host {controller}: {error}. Check the network.") from None
    if address.startswith("127.") and not interface.startswith("127."):
        return {"connection": connection, "bind": "0.0.0.0", "address": connection["location"]}
    return {"connection": connection, "bind": address, "address": address}
