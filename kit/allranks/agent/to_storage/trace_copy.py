"""Keep a copy of a rank's trace in the storage, which may fill up, fail for a while or be cleared.

A folder gets the changes at each flush. A bucket gets a snapshot now and then, from a thread of its own.
"""

from __future__ import annotations

import abc
import contextlib
import logging
import math
import queue
import random
import threading
import time

from allranks.agent.to_storage.milestones import Milestones
from allranks.agent.to_storage.placement import RankPlace
from allranks.agent.to_storage.relocation import Relocation
from allranks.agent.to_storage.timetable import PERIOD, Timetable
from allranks.agent.watch import RankWatch
from allranks.errors import AllranksError
from allranks.protocol.rank import StartRecording
from allranks.trace import layout, records
from allranks.trace.changes import Change, Tail
from allranks.trace.storage import locate
from allranks.trace.storage.deadlines import no_answer
from allranks.trace.storage.interface import Location, StoreFailure
from allranks.trace.writing.in_place import InPlaceWriter
from allranks.trace.writing.snapshot_writer import SnapshotWriter
from allranks.verbose import tolerate

_RETRY_SECONDS = 10.0
_TICK_SECONDS = 0.2
_CHECK_SECONDS = 10 * PERIOD  # between two looks at whether a busy rank's objects are still there
_PATIENCE = 8.0  # for all last writes together; the rank itself waits for 10 s
_PATIENCE_AFTER_FAILURE = 3.0
_STUCK_SECONDS = _PATIENCE  # a write that takes longer counts as a failure there, since a last one would not fit


def open_copy(options: StartRecording, watch: RankWatch, milestones: Milestones) -> TraceCopy:
    """Return the kind of copy that suits `options.out`."""
    out = locate(options.out)
    relocation = Relocation(options, out, watch, milestones)
    if out.storage.changes_in_place:
        return FolderCopy(out, relocation, watch)
    return BucketCopy(out, relocation, watch, milestones)


class TraceCopy(abc.ABC):
    """The stored copy of the files that a rank writes. It finds its own place under `out`."""

    is_in_place: bool  # so that it is a second old at most, and requests cost next to nothing
    lag: float  # the seconds that a write usually takes

    def __init__(self, out: Location, relocation: Relocation, watch: RankWatch) -> None:
        self._out, self._relocation, self._watch = out, relocation, watch
        self.error = ""  # why the copy is behind
        self.warning = ""  # for the job's log, from the first error on
        self._has_timed_out = False

    @property
    def place(self) -> RankPlace | None:
        """None until the rank has something to show, and the storage has let it claim a place."""
        return self._relocation.place

    @property
    def is_in_startup_folder(self) -> bool:
        return self._relocation.is_in_startup_folder

    @property
    def flush_seconds(self) -> float:
        """The pause between two flushes."""
        return records.flush_seconds(self.place.size if self.place else 1)

    @property
    def round_seconds(self) -> float:
        """The time in which every other agent has flushed once."""
        return 1.5 * self.flush_seconds

    @abc.abstractmethod
    def write(self, changes: list[Change], *, last: bool) -> None:
        """Take the latest changes, at each flush. `last` says that there may be no other chance to store them."""

    @abc.abstractmethod
    def hurry(self) -> None:
        """Store the trace soon. Any thread may ask for that, and so may a signal's handler."""

    def note_timeout(self) -> None:
        """Say that the rank has been quiet for the timeout. Any thread may do so."""
        self._has_timed_out = True

    def _has_missed_its_job(self) -> bool:
        """At a timeout or a death, look whether the others have formed their job. If so, the trace now says that."""
        if not (self._has_timed_out or self._watch.dead):
            return False
        self._has_timed_out = False
        return self._relocation.note_job_formed_without_us()

    def _warn(self, error: OSError | AllranksError) -> None:
        if self.warning:
            return
        warning = f"cannot write the trace to {self._out}: {_reason_of(error)}. The job goes on."
        if isinstance(error, StoreFailure):
            warning += f" {error.remedy}"
        self.warning = warning


class FolderCopy(TraceCopy):
    """Changes the files of a local or shared folder in place."""

    is_in_place = True
    lag = 0.0

    def __init__(self, out: Location, relocation: Relocation, watch: RankWatch) -> None:
        super().__init__(out, relocation, watch)
        self._writer: InPlaceWriter | None = None  # while the copy holds all changes so far
        self._retry_at = 0.0

    def write(self, changes: list[Change], *, last: bool) -> None:
        try:
            if self._relocation.update(last=last):
                self._writer, self._retry_at = None, 0.0
            elif self.place and self.is_in_startup_folder:  # its ranks may differ on the size, and one may leave
                _ensure_manifests(self.place)
        except (OSError, AllranksError) as error:
            self._warn(error)
        if self.place is None:
            return
        self._add(self.place, changes, last)
        if self._has_missed_its_job() and last:  # no further copy will be made
            self._add(self.place, self._watch.changes(), last)

    def hurry(self) -> None:
        """The next flush is soon enough."""

    def _add(self, place: RankPlace, changes: list[Change], last: bool) -> None:
        """Add the changes, or write all if the copy is behind."""
        if time.monotonic() < self._retry_at and not last:
            return
        if self._writer:
            try:
                self._writer.apply(changes)
                return
            except OSError:
                self._writer = None
            if not last:  # wait for the next flush: the program may be in the middle of clearing the folder
                return
        try:
            self._writer = self._write_all(place)
            self.error = ""
        except (OSError, AllranksError) as error:
            self.error = _reason_of(error)
            self._warn(error)
            self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _write_all(self, place: RankPlace) -> InPlaceWriter:
        _ensure_manifests(place)
        place.board.prepare()
        writer = InPlaceWriter(place.rank_folder)
        writer.apply(Tail(self._watch.fds).changes())
        return writer


class BucketCopy(TraceCopy):
    """Writes snapshots by a `Timetable`. Only its own thread waits for the store, but for a moment at the end."""

    is_in_place = False
    lag = 1.0

    def __init__(self, out: Location, relocation: Relocation, watch: RankWatch, milestones: Milestones) -> None:
        super().__init__(out, relocation, watch)
        self._milestones = milestones
        self._timetable = Timetable(time.time())
        self._last_writes: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()  # each is set once it was tried
        self._patience = _PATIENCE
        self._writing_since = math.inf
        self._knows_of_sigterm = False
        self._tail = Tail(watch.fds)
        self._writer: SnapshotWriter | None = None
        self._checked_at = time.monotonic()
        # Drivers log and warn on their own, and our stderr is the job's.
        logging.getLogger().addHandler(logging.NullHandler())
        logging.captureWarnings(True)
        threading.Thread(target=self._keep_writing, daemon=True).start()

    def write(self, changes: list[Change], *, last: bool) -> None:
        if identity := self._milestones.identity:
            self._timetable.origin = identity.time / 1e9
        self._timetable.note(changes, time.time(), is_stopped=self._watch.stopped)
        if self._watch.got_sigterm and not self._knows_of_sigterm:
            self._knows_of_sigterm = True
            self.hurry()
        if last:
            self._await_write()

    def hurry(self) -> None:
        self._timetable.is_urgent = True

    def _await_write(self) -> None:
        began, tried = time.monotonic(), threading.Event()
        if self.error or began - self._writing_since > _STUCK_SECONDS:
            self._patience = min(self._patience, _PATIENCE_AFTER_FAILURE)
        self._last_writes.put(tried)
        if not tried.wait(max(0.0, self._patience)):
            self._note_failure(no_answer())
        self._patience -= time.monotonic() - began

    # The thread that writes

    def _keep_writing(self) -> None:
        while True:
            awaited = None
            with contextlib.suppress(queue.Empty):
                awaited = self._last_writes.get(timeout=_TICK_SECONDS)
            if awaited or self._timetable.may_write(time.time()):
                self._writing_since = time.monotonic()
                with tolerate("write a snapshot", Exception):
                    self._try_to_write(last=awaited is not None)
                self._writing_since = math.inf
            if awaited:
                awaited.set()

    def _try_to_write(self, *, last: bool) -> None:
        try:
            if self._relocation.update(last=last):
                self._writer = None
            if self.place is None:
                return
            if self._has_missed_its_job() or last or self._writer is None:
                self.hurry()
            if self._timetable.is_due(time.time()):
                self._write(self.place)
        except (OSError, AllranksError) as error:
            self._timetable.fail(time.time())
            self._note_failure(error)

    def _write(self, place: RankPlace) -> None:
        is_routine = not self._timetable.is_urgent
        is_first = self._writer is None
        if self._writer is None:
            _ensure_manifests_in_turn(place)
            self._tail, self._writer = Tail(self._watch.fds), SnapshotWriter(place.rank_folder)
        schedule = self._timetable.begin(time.time())
        self._writer.apply(self._tail.changes())
        self._writer.write(schedule)

        # Only now, since a scheduler may kill us at any moment.
        is_check_due = not is_routine or time.monotonic() - self._checked_at >= _CHECK_SECONDS
        if is_check_due and not is_first:
            self._checked_at = time.monotonic()
            _ensure_manifests_in_turn(place)
            if not self._writer.check():
                self._writer.write(schedule)
        self._timetable.succeed()
        self.error = ""
        if is_routine:
            self._patience = _PATIENCE

    def _note_failure(self, error: OSError | AllranksError) -> None:
        self.error = _reason_of(error)
        self._warn(error)


def _ensure_manifests(place: RankPlace) -> None:
    layout.ensure_manifest(place.folder, place.size)
    if place.restart:
        layout.ensure_manifest(place.trace_folder, place.size)


def _ensure_manifests_in_turn(place: RankPlace) -> None:
    """Let rank 0 go first, and the others at random, since an object takes about one write a second, or only one."""
    if not place.restart and layout.has_manifest(place.folder, place.size):
        return
    if place.rank:
        time.sleep(random.uniform(0.1, 0.2 + min(2.0, place.size / 100)))
    try:
        _ensure_manifests(place)
    except OSError:
        if not layout.has_manifest(place.trace_folder, 1):
            raise


def _reason_of(error: OSError | AllranksError) -> str:
    """Why the trace could not be written, without a path."""
    return getattr(error, "strerror", None) or str(error)
