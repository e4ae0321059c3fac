"""The small files in a run's folder through which its agents cooperate, without a message between them."""

from __future__ import annotations

import contextlib

from allranks.trace.storage.interface import Location
from allranks.verbose import tolerate

_ABORT = "abort"
_PROGRESS = ".progress"
_NOW = ".now"
_TURN = ".turn-"
_TURNS_KEPT = 2  # before the present one, since hosts' clocks may differ


class Noticeboard:
    """The notices of the run in `folder`. Those that matter on a full disk are empty, and so need no space."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder

    def prepare(self) -> None:
        """Make the notices that are only renewed later, while there is room for them."""
        (self.folder / _PROGRESS).put()
        (self.folder / _NOW).create()

    def now(self) -> float:
        """The time on the storage's clock. Hosts' clocks may differ, but it stamps all files by its own."""
        stamp = self.folder / _NOW
        stamp.put()
        return stamp.info().modified

    def mark_progress(self) -> None:
        """Say that a rank has communicated, so that a hang can be told from a long wait without a trace."""
        with tolerate("mark the job's progress", OSError):
            (self.folder / _PROGRESS).put()

    def seconds_without_progress(self) -> float:
        """The time since any rank of the run marked its progress; 0 if that cannot be known."""
        try:
            marked = (self.folder / _PROGRESS).info().modified
            return self.now() - marked
        except OSError:
            return 0.0

    def claim(self, name: str, text: str = "") -> bool:
        """Put up a notice. Return False if another agent has done so."""
        try:
            return (self.folder / name).create(text.encode(errors="backslashreplace"))
        except OSError:  # better said twice than never
            return True

    def take_turn(self, turn: int, suffix: str = "") -> bool:
        """Return whether this agent is the first to ask for a turn. Each `suffix`, such as `.waiting`, has its own."""
        if not self.claim(f"{_TURN}{turn}{suffix}"):
            return False
        with contextlib.suppress(OSError):
            for name in self.folder.list(_TURN).files:
                number, _, _ = name.removeprefix(_TURN).partition(".")
                if int(number) < turn - _TURNS_KEPT:
                    (self.folder / name).delete()
        return True

    def order_abort(self) -> None:
        """Tell all agents to end their ranks."""
        self.claim(_ABORT)

    def is_aborted(self) -> bool:
        try:
            return (self.folder / _ABORT).is_file()
        except OSError:
            return False

    def clear(self) -> None:
        """Remove the notices that mean nothing without ranks. A verdict and an order to abort stay."""
        for name in self.folder.list(".").files:
            (self.folder / name).delete()
