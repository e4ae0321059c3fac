"""Find the stack behind a call, fast enough to do so on every launch."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Hashable, Sequence
from types import CodeType, FrameType
from typing import NamedTuple

from msgspec.structs import replace

from allranks.rank.probes import frames, jax_frames
from allranks.rank.probes.callsite.operands import leaf_in_line, name_of
from allranks.rank.probes.callsite.stacks import WholeStacks, callee_of
from allranks.rank.probes.callsite.streaks import Streak
from allranks.rank.probes.recorder import Recorder
from allranks.trace.privacy import public_path
from allranks.trace.stacks import Frames, is_plumbing, plain_function
from allranks.trace.tables import NEAREST_FRAMES, Site

# What a frame on the stack is to us.
_PLUMBING, _LIBRARY, _USER, _BOUNDARY, _JAX_FUNCTION, _JAX_DISPATCH, _NAMED_BARRIER, _NAN_REPLAY = range(8)
_MOST_CACHED = 20_000

Places = list[tuple[str, int, str]]  # the file, line and function of each frame, innermost first


class TracedCall(NamedTuple):
    """Where a call was traced, which gets its site when it is lowered."""

    places: Places  # the user's
    operand: str = ""
    whole: Frames = ()


class _Walk(NamedTuple):
    """What a stack holds, without its plumbing."""

    telling: list[FrameType]  # innermost first
    own: list[FrameType]  # the user's nearest
    jax_function: str
    label: str | None  # the name of the sync_global_devices that it lies in
    replays: tuple[str, ...]
    barrier_depth: int  # how many frames lie within that call


class Sites:
    """Turns a stack into the id of a `Site`, which it writes to the trace when it is new."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._stacks = WholeStacks(recorder)
        self.on_user_function: Callable[[CodeType], None] = lambda code: None
        self.before_call: Callable[[], None] | None = None  # ahead of each record that has a site
        # By id, since hashing a code object is slow. The second dict keeps those ids from being reused.
        self._roles: dict[int, int] = {}
        self._codes: list[CodeType] = []
        self._cache: dict[Hashable, int] = {}
        self._bare_sites: dict[Hashable, Site] = {}  # without names and shapes
        self._by_stack: dict[Hashable, int] = {}  # sites without names; in a barrier, by stack and label
        self._barrier_depths: dict[Hashable, int] = {}  # by stack
        self._streaks: dict[Hashable, Streak] = {}  # of names, by stack

    def here(self, operands: Sequence[object] = (), stack: Hashable = None) -> tuple[int, str]:
        """The id of the current site, and the name of the sync_global_devices that it lies in.

        `operands` are the arrays whose names the site is to have.
        With `stack`, a known site is one look-up. It must stand for each frame's code and instruction.
        """
        if self.before_call:
            self.before_call()
        if operands and stack in self._streaks and self._streaks[stack].is_settled:
            operands = ()
        if not operands:
            if site := self._by_stack.get(stack):
                return site, ""
            if stack in self._barrier_depths:
                barrier = jax_frames.barrier_name(sys._getframe(1 + self._barrier_depths[stack]))
                if site := self._by_stack.get((stack, barrier)):
                    return site, barrier
        walk = self._walk(sys._getframe(1))
        names = _names_of(operands, walk)
        site = self._site(walk, names)
        if stack and not walk.replays:  # those depend on variables too
            self._remember(stack, walk, site, names)
        return site, walk.label or ""

    def with_data(self, operands: Sequence[object] = (), shape: str = "") -> int:
        """The id of the current site, with the shape of its data. The caller remembers it, and calls `before_call`."""
        walk = self._walk(sys._getframe(1))
        return self._site(walk, _names_of(operands, walk), shape)

    def at(self, innermost: FrameType) -> int:
        """The id of the site at which another thread stands."""
        return self._site(self._walk(innermost))

    def line(self) -> int:
        """The id of a site with only the user's nearest frames, for what is no communication."""
        if self.before_call:
            self.before_call()
        walk = self._walk(sys._getframe(1))
        return self._site(walk._replace(telling=[], jax_function=""))

    def traced(self, operand: object) -> TracedCall:
        """Describe a call that is only being traced."""
        caller = sys._getframe(1)
        walk = self._walk(caller)
        # Under tree_map the leaf says more than the operand, which may be computed from it.
        name = name_of(jax_frames.leaf_being_mapped([frame for frame, _ in traceback.walk_stack(caller)]), walk.own)
        if not name:
            name = name_of(operand, walk.own)
        if not name:
            name = leaf_in_line(walk.own)
        whole = self._stacks.describe(walk.telling)
        return TracedCall(_users_places(walk, whole), public_path(name), whole)

    def _walk(self, frame: FrameType | None) -> _Walk:
        if max(len(self._cache), len(self._codes), len(self._by_stack), len(self._streaks)) > _MOST_CACHED:
            self._cache, self._roles, self._codes, self._by_stack, self._streaks = {}, {}, [], {}, {}
            self._bare_sites, self._barrier_depths = {}, {}
        roles = self._roles
        telling: list[FrameType] = []
        own: list[FrameType] = []
        jax_function, label = "", None
        replays: tuple[str, ...] = ()
        depth = barrier_depth = 0
        while frame is not None:
            role = roles.get(id(frame.f_code))
            if role is None:
                role = self._learn(frame)
            if role == _USER:
                telling.append(frame)
                own.append(frame)
            elif role == _LIBRARY:
                telling.append(frame)
            elif role == _BOUNDARY:
                break
            elif role == _NAN_REPLAY:  # the line that counts is the call which is being replayed
                telling, own, jax_function = [], [], ""
                replays += (jax_frames.replayed_error(frame),)
            elif role != _PLUMBING:
                if role == _NAMED_BARRIER:
                    label, barrier_depth = jax_frames.barrier_name(frame), depth
                if not telling:  # the outermost is the one that was called
                    jax_function = "" if role == _JAX_DISPATCH else frame.f_code.co_name
            frame, depth = frame.f_back, depth + 1
        return _Walk(telling, own[:NEAREST_FRAMES], jax_function, label, replays, barrier_depth)

    def _site(self, walk: _Walk, names: tuple[str, ...] = (), shape: str = "") -> int:
        steps = dict.fromkeys(reversed(_steps(walk.telling)))  # a recursion counts once, as in the trace
        key = hash((*steps, None, *_steps(walk.own))), walk.jax_function, walk.label, walk.replays
        if site := self._cache.get((key, names, shape)):
            return site
        bare = self._bare_sites.get(key)
        if bare is None:
            bare = self._bare_sites[key] = self._bare_site(walk)
        operands = tuple(map(public_path, names)) if any(names) else ()
        site = self._cache[key, names, shape] = self._recorder.site(replace(bare, operands=operands, shape=shape))
        return site

    def _bare_site(self, walk: _Walk) -> Site:
        whole = self._stacks.describe(walk.telling)
        callee = ""
        if whole and walk.own and not walk.jax_function:
            callee = callee_of(walk.own[0])
        return Site(
            self._recorder.users_frames(_users_places(walk, whole)),
            label=walk.label or "",
            replays=walk.replays,
            whole=whole,
            jax_function=walk.jax_function.strip("_"),
            callee=callee,
        )

    def _remember(self, stack: Hashable, walk: _Walk, site: int, names: tuple[str, ...]) -> None:
        if names:
            self._extend_streak(stack, names)
        elif walk.label is None:
            self._by_stack[stack] = site
        else:
            self._barrier_depths[stack] = walk.barrier_depth
            self._by_stack[stack, walk.label] = site

    def _extend_streak(self, stack: Hashable, names: tuple[str, ...]) -> None:
        if all(name.isidentifier() for name in names if name):
            self._streaks.setdefault(stack, Streak()).add(names)
        else:  # a container has other leaves to come
            self._streaks.pop(stack, None)

    def _learn(self, frame: FrameType) -> int:
        code = frame.f_code
        role = _role_of(code, frames.file_of(frame))
        if role == _USER:
            self.on_user_function(code)
        self._codes.append(code)
        self._roles[id(code)] = role
        return role


def _role_of(code: CodeType, file: str) -> int:
    if file == frames.BOUNDARY:
        return _BOUNDARY
    if jax_frames.is_named_barrier(code):
        return _NAMED_BARRIER
    if jax_frames.is_nan_replay(code):
        return _NAN_REPLAY
    if frames.is_users_function(file, code.co_name):
        return _USER
    if jax_frames.is_function_of_jax(code):
        return _JAX_DISPATCH if jax_frames.is_transformation(code) else _JAX_FUNCTION
    if is_plumbing(file) or file.startswith(frames.PACKAGE):
        return _PLUMBING
    return _LIBRARY


def _names_of(operands: Sequence[object], walk: _Walk) -> tuple[str, ...]:
    return tuple(name_of(operand, walk.own) for operand in operands)


def _steps(stack: list[FrameType]) -> list[tuple[int, int]]:
    return [(id(frame.f_code), frame.f_lasti) for frame in stack]


def _users_places(walk: _Walk, whole: Frames) -> Places:
    """All of the user's frames or, where the whole stack is not kept, the nearest."""
    if whole:
        return [(frame.file, frame.line, plain_function(frame)) for frame in whole if frame.user]
    return frames.places_of((frame, frame.f_lineno) for frame in walk.own)
