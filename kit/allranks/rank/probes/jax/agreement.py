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
    """What the ranks must agree on: the compiled instructions, or on GPUs those from before the compilation.

    Ranks that tune alone get different instructions, which fit together if their collectives are in one order.
    """
    compiled, kernels = executable.canonical_lines(), _kernels(collectives)
    if platform not in GPU_PLATFORMS:
        return Agreement(compiled + kernels)
    outline, source = kernels + _schedule(collectives), lowered.program_lines(executable)
    if source:
        return Agreement(source + outline, hash_of(compiled), hash_of(outline))
    lines = [_SCRATCH.sub("", line) for line in compiled]
    return Agreement(lines + outline, hash_of(compiled), hash_of(outline), is_deserialised=True)


def hash_of(lines: Sequence[str], *more: object) -> int:
    return digest(hashlib.blake2b("\n".join(lines).encode()).digest(), *more)


def _kernels(collectives: Sequence[Instruction]) -> list[str]:
    """The lines of each distinct kernel. Its code says where the data goes, and is not among the instructions."""
    lines, seen = [], set()
    for each in collectives:
        if each.code and each.code not in seen:
            seen.add(each.code)
            lines += lowered.kernel_text(each.code).splitlines()
    return lines


def _schedule(collectives: Sequence[Instruction]) -> list[str]:
    """A line for each collective. Those that look alike go by their order in the source, since tuning renames them."""
    looks, places = [], defaultdict(set)
    for each in collectives:
        look = (
            f"{each.kind} {each.shape} {each.reduction} on channel {each.channel}, "
            f"groups #{digest(each.groups):x} {each.context}"
        )
        looks.append(look)
        places[look].add(each.frames[:1])
    lines = []
    for position, (look, each) in enumerate(zip(looks, collectives), 1):
        number = sorted(places[look]).index(each.frames[:1]) + 1
        lines.append(f"collective {position}: {look} (number {number} in the source)")
    return lines
