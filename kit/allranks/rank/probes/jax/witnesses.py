"""Find arrays that become ready when a launch has finished, and that we may hold on to until then.

JAX has no callback for the end of a launch, so `Completions` polls such an array: the launch's witness.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from allranks.arrays import unseen
from allranks.rank.probes.jax.private import buffers
from allranks.verbose import tolerate

_SMALL_SIZE = 1024  # elements
_FOLLOWER = """
module @allranks_follower {{
  func.func @main(%result: {type}) -> tensor<0xi1> {{
    %nothing = stablehlo.constant dense<> : tensor<0xi1>
    return %nothing : tensor<0xi1>
  }}
}}
"""


class Witnesses:
    """Makes the witnesses for the launches of one program.

    The cheap witness is a small result itself, often the loss. A large result must not be kept alive, and a donated
    one can no longer be asked. For those we launch a follower: an empty program that takes the result as its
    argument. The follower's own result has no elements, belongs to us alone, and is ready as soon as that argument is.
    """

    def __init__(self, aliased: frozenset[int] = frozenset()) -> None:
        self._aliased = aliased  # results that reuse a donated argument, and so are likely to be donated in turn
        self.position: int | None = None  # of the result to watch, once that is chosen
        self._use_follower = False
        self._can_follow = True
        self._follower: Callable[[Any], list[Any]] | None = None

    def choose(self, shapes: Mapping[int, tuple[int, ...]]) -> None:
        """Choose the result to watch, given the results' shapes by position."""
        sizes = {position: math.prod(shape) for position, shape in shapes.items()}

        def needs_follower(position: int) -> bool:
            return position in self._aliased or sizes[position] > _SMALL_SIZE

        self.position = min(reversed(sizes), key=lambda position: (needs_follower(position), sizes[position]))
        self._use_follower |= needs_follower(self.position)

    def note_donation(self) -> None:
        """Use a follower from now on: a result was donated or deleted before we saw it ready."""
        self._use_follower = True

    def make(self, result: Any) -> list[Any]:
        """Arrays that are all ready once `result` is."""
        if self._use_follower and self._can_follow:
            with tolerate("follow a launch with an empty program", RuntimeError, Exception):
                if self._follower is None:
                    self._follower = _compile_follower(result)
                return self._follower(result)
            self._can_follow = False
        return [result]


def _compile_follower(like: Any) -> Callable[[Any], list[Any]]:
    """Empty programs that take the local shards of an array like this one, and give an empty array for each.

    Each device has its own, since on CPUs a launch on several devices waits for threads that a hung program may hold.
    """
    programs = []
    for shard in buffers.local_handles(like):
        [device] = shard.devices()
        text = _FOLLOWER.format(type=unseen.tensor_type(shard.shape, shard.dtype))
        programs.append(unseen.compile_unseen(text, device))

    def follow(array: Any) -> list[Any]:
        shards = buffers.local_handles(array)
        return [program([shard]) for program, shard in zip(programs, shards)]

    return follow
