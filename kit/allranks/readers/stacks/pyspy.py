"""Pick what peek needs out of py-spy's dumps."""

from __future__ import annotations

import os
import re
from typing import Any

from allranks.ranges import MAX_RANKS
from allranks.readers.stacks.sources import BareFrame
from allranks.trace.sightings import Start

Dumped = dict[str, Any]  # a thread or a frame, as py-spy's JSON has it

_LIBC = re.compile(r"/lib(c|pthread)[.-]|vdso|^$")
_SLEEPS = re.compile(r"sleep|poll|select")


def locations(frames: list[Dumped]) -> tuple[BareFrame, ...]:
    """Return where each frame is. Some versions of py-spy put the class before a method's name, which is dropped."""
    return tuple(BareFrame(frame["filename"], frame["line"], frame["name"].rpartition(".")[2]) for frame in frames)


def hash_of_locals(frames: list[Dumped]) -> int:
    """Hash the local variables. What a container holds does not count, since other threads may change that."""
    state = []
    for frame in frames:
        for variable in _locals(frame):
            state.append(variable["addr"])
            if _text(variable).lstrip("-")[:1].isdigit():  # a new number may take the address of the last
                state.append(variable["repr"])
    return hash(tuple(state))


def start_in(frame: Dumped) -> Start | None:
    """Return the arguments of jax.distributed.initialize, if this is its frame."""
    if not frame["filename"].endswith("/jax/_src/distributed.py"):
        return None
    values = {variable["name"]: _text(variable) for variable in _locals(frame)}
    size, rank = values.get("num_processes", ""), values.get("process_id", "")
    if not size.isdecimal() or not rank.isdecimal():
        return None
    if not int(rank) < int(size) <= MAX_RANKS:
        return None
    return Start(values.get("coordinator_address", "").strip('"'), int(size), int(rank))


def split_native(frames: list[Dumped]) -> tuple[list[Dumped], list[Dumped]]:
    """Return the Python frames of a native stack, and the native frames inside the innermost of them."""
    python = [frame for frame in frames if not frame["module"] and frame["filename"] != "?"]
    if not python:
        return [], []
    return python, frames[: frames.index(python[0])]


def may_be_cut(native: list[Dumped]) -> bool:
    """Whether py-spy may have stopped unwinding in the C library, as it does in a thread that was running."""
    for frame in native:
        if _SLEEPS.search(frame["name"]) or not _LIBC.search(frame["module"] or ""):
            return False
    return bool(native)


def native_name(frame: Dumped) -> str:
    """Return the frame's function or, for a bare address, its library."""
    if frame["name"].startswith("0x"):
        return str(os.path.basename(frame["filename"]))
    return str(frame["name"])


def _locals(frame: Dumped) -> list[Dumped]:
    return frame["locals"] or []


def _text(variable: Dumped) -> str:
    return variable["repr"] or ""
