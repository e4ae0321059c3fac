"""Sample what JAX has allocated on this rank's accelerators, and look for the line when that climbs."""

from __future__ import annotations

import threading
import time
from collections import Counter
from typing import Any, NamedTuple

import jax

from allranks.rank.probes import frames
from allranks.rank.probes.jax.private import backends
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.trace.entries.base import Frame
from allranks.trace.entries.memory import DeviceMemory, LimitOf, MemoryLimit
from allranks.trace.writing.memory_series import MemorySeries, gains_entry
from allranks.verbose import tolerate

_PAUSE_SECONDS = 0.2
_MOST_ARRAYS = 5_000  # of more, a census takes a sample
_PAUSE_PER_CENSUS = 300  # times its cost


class DeviceReading(NamedTuple):
    used: int
    limit: int  # 0 if it is not told
    name: str


class _Census(NamedTuple):
    time: int
    sizes: Counter[Frame | None]  # of the live arrays, by the line that made them


class DeviceMemoryWatch:
    """Only the rank can ask its devices. It does so while a cell runs, from a thread that CPUs do without."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._series = MemorySeries(DeviceMemory, time.time_ns())
        self._is_in_cell = threading.Event()
        self._has_thread = self._is_closed = False
        self._census: _Census | None = None
        self._census_due = 0.0

    def install(self, patches: Patches) -> None:
        backends.for_each_backend(patches, self._on_backend)
        patches.on_undo(self._close)

    def begin_cell(self) -> None:
        self._series.begin_cell(time.time_ns())
        self._census = None
        self.resume()

    def resume(self) -> None:
        self._is_in_cell.set()

    def returned(self) -> None:
        """Take a last sample. After an error, its traceback still holds the arrays of the functions that failed."""
        self._is_in_cell.clear()
        if self._has_thread:
            with tolerate("read the devices' memory", RuntimeError, Exception):
                self._look(is_last=True)

    def start(self) -> None:
        if not self._has_thread:
            self._has_thread = True
            threading.Thread(target=self._run, name="allranks device memory", daemon=True).start()

    def _on_backend(self, backend: Any) -> None:
        if backend.platform != "cpu":
            self.start()

    def _close(self) -> None:
        self._is_closed = True
        self._is_in_cell.set()

    def _run(self) -> None:
        with tolerate("sample the devices' memory", RuntimeError, Exception):
            while self._is_in_cell.wait() and not self._is_closed:
                self._look(is_last=False)
                time.sleep(_PAUSE_SECONDS)

    def _look(self, *, is_last: bool) -> None:
        reading, now = fullest_device(), time.time_ns()
        if reading is None or not (self._series.see(now, reading.used) or is_last):
            return
        limits: tuple[MemoryLimit, ...] = ()
        if reading.limit > 0:
            limits = (MemoryLimit(LimitOf.DEVICE, reading.limit, reading.used),)
        sample = self._series.sample(now, reading.used, self._recorder.ring.count, limits, device=reading.name)
        self._recorder.note(sample)
        if is_last or sample.is_nearly_full:  # a census keeps all arrays alive for a moment
            return
        if time.monotonic() >= self._census_due and self._series.take_climb():
            self._take_census()

    def _take_census(self) -> None:
        began = time.thread_time()
        before, self._census = self._census, _Census(time.time_ns(), _live_bytes_by_line())
        self._census_due = time.monotonic() + _PAUSE_PER_CENSUS * (time.thread_time() - began)
        if before:
            gained = self._census.sizes.copy()
            gained.subtract(before.sizes)
            self._recorder.note(gains_entry(before.time, self._census.time, gained, on_device=True))


def fullest_device() -> DeviceReading | None:
    """Read the local devices, without starting a backend. None if there is none, or its devices keep no count."""
    backend = backends.default_backend()
    if backend is None:
        return None
    readings = []
    for device in backend.local_devices():
        counts = device.memory_stats() or {}
        if "bytes_in_use" in counts:
            readings.append(DeviceReading(counts["bytes_in_use"], counts.get("bytes_limit", 0), str(device)))
    return max(readings, default=None)


def _live_bytes_by_line() -> Counter[Frame | None]:
    arrays = jax.live_arrays()
    stride = len(arrays) // _MOST_ARRAYS + 1
    origins = [(array.traceback, array.aval) for array in arrays[::stride]]
    del arrays
    by_traceback: Counter[Any] = Counter()
    for traceback, aval in origins:
        by_traceback[traceback] += aval.size * aval.dtype.itemsize * stride
    sizes: Counter[Frame | None] = Counter()
    for traceback, size in by_traceback.items():
        sizes[_line_of(traceback)] += size
    return sizes


def _line_of(traceback: Any) -> Frame | None:
    if traceback is None:
        return None
    places = [(frame.file_name, frame.line_num, frame.function_name) for frame in traceback.frames]
    return next(iter(frames.describe_users(places)), None)
