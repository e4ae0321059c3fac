"""Say what a sample of the rank's thread stands for."""

from __future__ import annotations

import functools
import linecache

from allranks.agent.sampling.samples import Sample, SleepsOn
from allranks.runtimes.calls import CALLS, Form, Purpose
from allranks.source.polling import polling_lines
from allranks.trace.entries.base import Frame, innermost_of_user
from allranks.trace.entries.timing import Spent, Spot
from allranks.trace.timing.profile import SpotSample


def spot_sample(sample: Sample, *, has_jax: bool, has_mpi: bool) -> SpotSample:
    frame = innermost_of_user(sample.frames)
    spot = Spot(frame, sample.spent, is_stopped=sample.is_stopped)
    if has_jax and _waits_for_device(sample):
        spot = Spot(frame, Spent.DEVICE)
    elif sample.awaited and spot.spent is Spent.WAITING:
        spot = Spot(frame, Spent.WAITING, sample.awaited.name, innermost_of_user(sample.awaited.frames))
    is_polling = has_mpi and frame is not None and _polls_at(frame)
    return SpotSample(sample.time, sample.seconds, spot, is_polling, sample.is_in_launch)


def _waits_for_device(sample: Sample) -> bool:
    """Whether it sleeps inside JAX. A launch, and some ways to wait for one, go from the user's line to C++."""
    if sample.spent is not Spent.WAITING or sample.wait is SleepsOn.GIL:
        return False
    if sample.runtime or sample.is_in_launch:
        return True
    return sample.wait is SleepsOn.NATIVE and bool(sample.frames) and sample.frames[0].user


@functools.lru_cache(maxsize=4096)
def _polls_at(frame: Frame) -> bool:
    return frame.line in polling_lines("".join(linecache.getlines(frame.file)), _names_of_polls())


@functools.cache
def _names_of_polls() -> frozenset[str]:
    names: set[str] = set()
    for call in CALLS:
        if call.purpose is Purpose.TEST or (call.purpose is Purpose.PROBE and call.form is Form.NONBLOCKING):
            names.update((call.name, call.name.lower()))
    return frozenset(names)
