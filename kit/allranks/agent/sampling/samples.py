"""What the sampler gives to those who sum it up."""

from __future__ import annotations

import enum
from collections import deque
from typing import NamedTuple

from allranks.trace.entries.base import innermost_of_user
from allranks.trace.entries.process import Thread
from allranks.trace.entries.timing import Spent
from allranks.trace.stacks import Frames

_MOST_WAITING = 10_000


class SleepsOn(enum.StrEnum):
    """What a sleeping thread sleeps on."""

    GIL = "gil"
    LOCK = "lock"  # one of Python's, as in a queue, a future, an event or a join
    NATIVE = "native"  # a lock or condition of a C library, as when JAX waits for a launch's result
    OTHER = "other"  # a timer, a file, a socket or another process


class Sample(NamedTuple):
    """One look at the thread that runs the user's code."""

    time: int  # nanoseconds on the clock of the rank's records
    seconds: float  # that it stands for: as a rule, those since the sample before
    cell: int
    spent: Spent  # to spin inside MPI counts as computing
    frames: Frames = ()  # its `essential_frames`; none if they are unreadable
    runtime: str = ""  # "jax" or "mpi", if the frames or the records show that the thread is inside it
    wait: SleepsOn | None = None  # None unless it sleeps, and the system shows on what
    awaited: Thread | None = None  # the thread that it waits for, if known; the name of that may be unknown too
    device_seconds: float | None = None  # CPU time of XLA's threads since the last sample that had it; most have none
    is_in_launch: bool = False  # of a program that communicates
    is_stopped: bool = False  # it is descheduled by a signal or a debugger


def essential_frames(frames: Frames) -> Frames:
    """Return a stack's innermost frame and, if that is a library's, the user's innermost one.

    Thousands of samples may wait in a feed, and each would otherwise keep a stack of its own, hundreds of frames deep.
    """
    users = innermost_of_user(frames)
    if users is None or frames[0].user:
        return frames[:1]
    return frames[0], users


class SampleFeed:
    """Holds samples until one reader takes them, in any thread. A reader that falls far behind loses the oldest."""

    def __init__(self) -> None:
        self._samples: deque[Sample] = deque(maxlen=_MOST_WAITING)

    def add(self, sample: Sample) -> None:
        self._samples.append(sample)

    def take(self) -> list[Sample]:
        """Return the samples that have come since the last call, oldest first."""
        return [self._samples.popleft() for _ in range(len(self._samples))]
