"""What `--numbers` stores, so that two runs can be compared: sketches of the arrays that go into and out of calls.

`trace/sketches.py` explains a sketch's numbers.
"""

from __future__ import annotations

from allranks.trace.entries.base import Entry, Frame, Part

STOPPED = "--numbers has stopped"  # so begins the `Problem` of a rank whose later calls have no sketches


class SketchedArray(Part, frozen=True):
    """An input or a result, as it is in every call."""

    name: str  # such as params['w']
    shape: str  # of the whole, such as f32[8,4]
    shards: tuple[int, ...] = ()  # into how many each axis is split; empty if none is
    is_key: bool = False
    is_seed: bool = False  # an input from which the program draws random numbers
    is_index: bool = False  # an input with which it picks rows of an array


class SketchedFunction(Entry, tag="sketched_function", frozen=True):
    """A compiled program, or a kind of MPI call. It stands before the first `Sketches` that has its `id`."""

    id: int
    name: str
    inputs: tuple[SketchedArray, ...] = ()
    results: tuple[SketchedArray, ...] = ()
    devices: int = 1
    is_global: bool = False  # its arrays span several processes
    is_of_jax: bool = False  # one operation or function of JAX's, which was called outside `jit`
    has_gradient: bool = False
    is_mpi: bool = False  # then `devices` counts the communicator's ranks, and the inputs are this rank's contribution
    reduction: str = ""  # such as SUM; empty for a broadcast
    root: int | None = None  # the only rank that has results


class Sketches(Entry, tag="sketches", frozen=True):
    """One call. A rank's sketches are numbered through a cell, from 0, so that an array is sketched only once."""

    function: int
    site: int
    first: int  # the number of the first of `rows`. MPI's calls are numbered apart, and this counts those.
    rows: bytes  # the sketches of the inputs that are new, and then of all results
    inputs: bytes = b""  # the number of each input's sketch, as int32
    is_wide: bool = False  # the rows are float64, and not float32
    built_at: tuple[tuple[int, int], ...] = ()  # the position of a new input, and the site that made it


class Rounding(Entry, tag="rounding", frozen=True):
    """How far rounding moves the results of the call whose `Sketches` come next.

    Each is the norm of a difference in a whole result, as estimated from this rank's shards.
    """

    call: int  # among the rank's `Sketches` in the cell, from 0
    fine: tuple[float, ...] = ()  # if inputs and sums are rounded otherwise
    coarse: tuple[float, ...] = ()  # if the inputs are off by `sketches.COARSE`, or by one step of their type
    obstacle: str = ""  # why it was not measured


class Profile(Entry, tag="profile", frozen=True):
    """Where in an array its numbers lie: for each axis, signed sums over bins of this rank's shards."""

    sketch: int  # the number of the array's sketch
    axes: tuple[bytes, ...]  # float64


class Operand(Part, frozen=True):
    """An array that an operation takes."""

    dtype: str  # as NumPy names it
    shape: tuple[int, ...]
    logged: int = 0  # of indices: how many numbers follow the operation's sketch. All, or else each column's range.


class Recipe(Part, frozen=True):
    """How to repeat an operation in plain JAX."""

    call: str  # an expression, in which the operands are x0, x1 and so on
    operands: tuple[Operand, ...] = ()


class Node(Part, frozen=True):
    """A value inside a program: an input, or a result of an operation."""

    operation: str  # the primitive; empty for an input
    shape: str  # within shard_map, of one device's part
    operands: tuple[int, ...] = ()  # positions among the nodes. A loop's state lists each value that it may be.
    frame: Frame | None = None
    within: str = ""  # the function of JAX's that the operation is part of
    is_backward: bool = False
    literals: tuple[str, ...] = ()  # its operands that are plain numbers
    parameters: str = ""  # a hash of the operation's own, such as its axes
    loop: str = ""  # scan or while: the innermost that it lies in
    mesh: tuple[int, ...] = ()  # within shard_map: the sizes of the axes that it splits
    mapped_at: Frame | None = None  # that shard_map
    recipe: Recipe | None = None  # outside shard_map, if it has a plain one


class Inside(Entry, tag="inside", frozen=True):
    """The values on the way to one result of a launch, in the order in which they were computed."""

    nodes: tuple[Node, ...] = ()  # the last is that result
    rows: bytes = b""  # float64: `sketches.TAP_COLUMNS`, and then a sketch
    nudged: tuple[bytes, ...] = ()  # the same, from launches that were rounded otherwise
    obstacle: str = ""  # why the launch could not be entered


NumbersEntry = SketchedFunction | Sketches | Rounding | Profile | Inside
