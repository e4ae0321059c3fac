"""What must be the same in the ranks' copies of a program."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from allranks.rank.probes.hlo.collectives import Instruction
from allranks.rank.probes.jax.private import lowered
from allranks.rank.probes.jax.private.executables import Executable
from allranks.rank.probes.jax.private.versions import GPU_PLATFORMS
from allranks.trace.records import digest

_SCRATCH = re.compile(r"(?<=, [us]8\[)[0-9]+(?=\]\{0\}\))")  # the last result of a call to cuDNN or cuBLAS


class Agreement(NamedTuple):
    lines: list[str]  # on which the ranks must agree
    tuning: int = 0  # a hash of the compiled instructions, where ranks may differ in those
    outline: int = 0  # there also a hash of the collectives, which is all that a deserialised copy can be held to
    is_deserialised: bool = False


def agreement_on(executable: Executable, platform: str, collectives: Sequence[Instruction]) -> Agreement:
    """Ranks that tune alone get different instructions, which fit together if their collectives are in one order."""
    compiled, kernels = executable.canonical_lines(), _kernels(collectives)
    if platform not in GPU_PLATFORMS:
        return Agreement(compiled + kernels)
    outline, source = kernels + _schedule(collectives), lowered.program_lines(executable)
    lines = source or [_SCRATCH.sub("", line) for line in compiled]
    return Agreement(lines + outline, hash_of(compiled), hash_of(outline), is_deserialised=not source)


def hash_of(lines: Sequence[str], *more: object) -> int:
    return digest(hashlib.blake2b("\n".join(lines).encode()).digest(), *more)


def _kernels(collectives: Sequence[Instruction]) -> list[str]:
    """Their code says where the data goes, and is not among the instructions."""
    codes = dict.fromkeys(each.code for each in collectives if each.code)
    return [line for code in codes for line in lowered.kernel_text(code).splitlines()]


def _schedule(collectives: Sequence[Instruction]) -> list[str]:
    """Collectives that look alike are numbered by the order of their source lines. Tuning changes their names."""
    looks = [
        f"{each.kind} {each.shape} {each.reduction} on channel {each.channel}, "
        f"groups #{digest(each.groups):x} {each.context}"
        for each in collectives
    ]
    places = defaultdict(set)
    for look, each in zip(looks, collectives):
        places[look].add(each.frames[:1])
    return [
        f"collective {position}: {look} (number {sorted(places[look]).index(each.frames[:1]) + 1} in the source)"
        for position, (look, each) in enumerate(zip(looks, collectives), 1)
    ]
