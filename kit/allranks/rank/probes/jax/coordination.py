"""Record barriers and key-value waits of JAX's coordination service, and guard the barriers."""

from __future__ import annotations

import functools
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from threading import get_ident

from allranks.errors import Refused
from allranks.guard.protocol import NO_VALUES, Answer, VoteRequest
from allranks.rank.probes.callsite.sites import Sites
from allranks.rank.probes.jax.observers import JaxObserver
from allranks.rank.probes.jax.private import dispatching, distributed
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.trace.privacy import conceal
from allranks.trace.records import Flag, Kind, State
from allranks.trace.tables import Operation

_SLICE_MS = 500  # a native wait ignores Interrupt, so the cell's thread waits for a key in slices


class Coordination:
    """Wraps the methods of the service's client. Barriers are matched by name and by how often it has occurred."""

    def __init__(self, recorder: Recorder, sites: Sites, observers: Sequence[JaxObserver]) -> None:
        self._recorder, self._sites, self._observers = recorder, sites, observers
        self._current_stack = dispatching.stack_reader()
        self._occurrences: Counter[int] = Counter()
        self._recent_keys: deque[str] = deque(maxlen=256)

    def install(self, patches: Patches) -> None:
        client = distributed.client_class()
        wrappers: dict[str, Callable[..., object]] = {
            "wait_at_barrier": self._barrier,
            "get_live_nodes": self._live_nodes,
            "blocking_key_value_get": self._get,
            "blocking_key_value_get_bytes": self._get,
        }
        for name, wrapper in wrappers.items():
            patches.wrap(client, name, _through(wrapper, getattr(client, name)))

    def _barrier(
        self, wait: Callable[..., object], barrier_id: str, timeout_in_ms: int, process_ids: Sequence[int] | None = None
    ) -> object:
        def enter(left_ms: int) -> object:
            return wait(barrier_id, left_ms, process_ids)

        return self._meet(f"barrier {barrier_id!r}", str(barrier_id), process_ids, timeout_in_ms, enter)

    def _live_nodes(self, ask: Callable[[Sequence[int]], object], process_ids: Sequence[int]) -> object:
        """Treat `live_devices` as a barrier: it waits for all members that live, without a time limit."""
        return self._meet("live_devices", "live_devices()", process_ids, None, lambda _: ask(process_ids))

    def _meet(
        self,
        operation: str,
        name: str,
        process_ids: Sequence[int] | None,
        limit_ms: int | None,
        enter: Callable[[int], object],
    ) -> object:
        """Record and guard a barrier. `enter` gets the time that is left of its limit."""
        recorder = self._recorder
        is_cells_thread = get_ident() == recorder.thread
        if recorder.looking and is_cells_thread:
            raise Refused("a barrier cannot be entered while the rank is inspected")
        members = _members(process_ids)
        group = recorder.group(members, name)
        self._occurrences[group] += 1
        seq, left_ms = self._occurrences[group], limit_ms or 0
        if recorder.voter and recorder.guarded and is_cells_thread:
            serial = self._record(Kind.BARRIER, operation, State.HELD, group=group, seq=seq, limit_ms=left_ms)
            began = time.monotonic()
            if self._hold(serial, members, group, seq, limit_ms) == Answer.RELEASED:
                # The caller's own timeout has run, and must fire as it would without us.
                left_ms = max(1, left_ms - int(1000 * (time.monotonic() - began)))
        else:
            serial = self._record(Kind.BARRIER, operation, State.ENTERED, group=group, seq=seq, limit_ms=left_ms)
            if recorder.voter:
                recorder.voter.announce_barrier(len(members), group, seq)
        return self._inside(Kind.BARRIER, serial, enter, left_ms)

    def _hold(self, serial: int, members: frozenset[int], group: int, seq: int, limit_ms: int | None) -> int:
        """Vote on a barrier, and return the guard's answer. Raises `Refused` if that is no."""
        recorder, answer, patience = self._recorder, Answer.REFUSED, None
        voter, cell = recorder.voter, recorder.cell
        assert voter
        if limit_ms is not None:
            patience = limit_ms / 1000
        try:
            if voter.board and voter.board.agree(members, (cell, group, seq, 0), NO_VALUES):
                answer = Answer.GO
            else:
                answer = voter.vote(VoteRequest.BARRIER, len(members), cell, group, seq, 0, patience)
        finally:
            if answer == Answer.REFUSED:
                recorder.ring.advance(serial, State.REFUSED)
                self._occurrences[group] -= 1
            else:
                recorder.ring.advance(serial, State.ENTERED)
        if answer == Answer.REFUSED:
            raise Refused("allranks stopped this barrier before it began")
        return answer

    def _get(self, get: Callable[[str, int], object], key: str, timeout_in_ms: int) -> object:
        flags = 0
        if key in self._recent_keys:  # reading a key again is polling, and no progress
            flags = Flag.PEEK
        self._recent_keys.append(key)
        serial = self._record(Kind.KEY, f"wait for key {conceal(key)}", State.ENTERED, flags=flags)
        if self._recorder.voter and get_ident() == self._recorder.thread:
            get = functools.partial(_in_slices, get)
        return self._inside(Kind.KEY, serial, get, key, timeout_in_ms)

    def _record(
        self, kind: int, name: str, state: int, *, group: int = 0, seq: int = 0, limit_ms: int = 0, flags: int = 0
    ) -> int:
        recorder = self._recorder
        operation = recorder.operation(Operation(name[:300]))
        site, _ = self._sites.here((), self._current_stack())
        return recorder.ring.append(
            kind, state, recorder.flags() | flags, recorder.cell, operation, site,
            group=group, seq=seq, signature=group, thread=get_ident(), count=min(int(limit_ms), 2**62),
        )  # fmt: skip

    def _inside(self, kind: int, serial: int, call: Callable[..., object], *arguments: object) -> object:
        """Make the call, and close its record."""
        state = State.FAILED
        try:
            result = call(*arguments)
            state = State.DONE
        finally:
            self._recorder.ring.advance(serial, state)
        for observer in self._observers:
            observer.after_wait(kind)
        return result


def _members(process_ids: Sequence[int] | None) -> frozenset[int]:
    """The ranks at a barrier, which are all by default."""
    if process_ids:
        return frozenset(process_ids)
    if process := distributed.process():
        return frozenset(range(process[1]))
    return frozenset({0})


def _through(wrapper: Callable[..., object], method: Callable[..., object]) -> Callable[..., object]:
    """A method that calls `wrapper` with the original, bound to its client."""

    def call(client: object, /, *args: object, **kwargs: object) -> object:
        return wrapper(functools.partial(method, client), *args, **kwargs)

    return call


def _in_slices(get: Callable[[str, int], object], key: str, timeout_in_ms: int) -> object:
    """Wait for a key as `get` does, but so that Interrupt can end the wait."""
    if timeout_in_ms <= _SLICE_MS:
        return get(key, timeout_in_ms)
    deadline = time.monotonic() + timeout_in_ms / 1000
    try:
        while (left := int(1000 * (deadline - time.monotonic()))) > _SLICE_MS:
            try:
                return get(key, _SLICE_MS)
            except RuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
    except KeyboardInterrupt as interrupt:
        interrupt.__context__ = None  # the end of a slice is no error of the program's, and quotes the key
        raise
    return get(key, max(left, 1))
