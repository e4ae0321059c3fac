"""Where calls came from.

The site of a call of mpi4jax holds the stack on which JAX traced it. Outside the jitted function, that is the stack of
the first launch, perhaps in another cell. The true callers are in the record of the launch that ran it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import msgspec

from allranks.diagnosis.forks import Callers, compare_stacks
from allranks.trace.cell import Call, Cell
from allranks.trace.masks import first_of_each
from allranks.trace.records import Flag, Kind
from allranks.trace.stacks import Frames, plain_function, users_frames
from allranks.trace.tables import NEAREST_FRAMES, Site, bare_name


def callers_of(cell: Cell, calls: Mapping[int, Call]) -> Callers:
    """Compare the stacks of some calls, by rank."""
    stacks = {rank: call.site.stack for rank, call in as_launched(cell, calls).items()}
    return compare_stacks(stacks, cell.tables.sources)


def as_launched(cell: Cell, calls: Mapping[int, Call]) -> Mapping[int, Call]:
    """The calls with their true callers. They are to be compared, so if one's launch is in doubt, none is changed."""
    launches = {}
    for rank, call in calls.items():
        if call.flags & Flag.IN_PROGRAM:
            possible = _possible_launches(cell, call)
            if len({launch.site.stack for launch in possible}) != 1:
                return calls
            launches[rank] = possible[0]
    within = {rank: _frames_within(launch, calls[rank]) for rank, launch in launches.items()}
    longest = max(within.values(), key=len, default=())
    corrected = dict(calls)
    for rank, launch in launches.items():
        call, frames = calls[rank], within[rank]
        if _was_traced_elsewhere(call, frames, launch, longest):
            frames = longest
        if frames:
            corrected[rank] = dataclasses.replace(call, site=_with_stack(call.site, frames + launch.site.stack))
    return corrected


def _with_stack(site: Site, stack: Frames) -> Site:
    if site.whole:
        return msgspec.structs.replace(site, frames=users_frames(stack), whole=stack)
    return msgspec.structs.replace(site, frames=users_frames(stack))


def _was_traced_elsewhere(call: Call, frames: Frames, launch: Call, peers_frames: Frames) -> bool:
    """Whether a call is in a jitted helper that has kept its first callers.

    Then only a peer that traced the helper anew shows the way to it.
    """
    is_cut_off = not call.site.whole and len(call.site.frames) == NEAREST_FRAMES  # so it lacks callers anyway
    if not peers_frames or is_cut_off:
        return False
    if bare_name(plain_function(peers_frames[-1])) != bare_name(launch.operation.name):
        return False
    return call.site.stack[:1] == peers_frames[:1] and frames == peers_frames[: len(frames)]


def without_callers(cell: Cell, call: Call) -> Site:
    """A call's site, without the frames that lie outside its jitted function."""
    if not call.flags & Flag.IN_PROGRAM:
        return call.site
    launches = _possible_launches(cell, call)
    if launches and (frames := _frames_within(launches[0], call)):
        return _with_stack(call.site, frames)
    return call.site


def _possible_launches(cell: Cell, call: Call) -> list[Call]:
    """A launch for each line that may have run a call. The host runs ahead, and sees a launch end only later."""
    events = cell.ranks[call.rank].events
    earlier = events[(events["start"] <= call.start) & (events["kind"] == Kind.PROGRAM)]
    is_around = earlier["end"] == 0
    if call.end:
        is_around |= earlier["end"] >= call.end
    if not is_around.any():  # a launch's end is an estimate, which may lie before its last call
        is_around = earlier["end"] >= min(call.start, earlier["end"].max(initial=0))
    around = earlier[is_around]
    launches = cell.calls(call.rank, first_of_each(around, "site", "operation"))
    of_its_function = [launch for launch in launches if _frames_within(launch, call)]
    return of_its_function or launches


def _frames_within(launch: Call, call: Call) -> Frames:
    """The call's frames up to that of the launched function. Empty if that function is not among them."""
    frames, function = call.site.stack, bare_name(launch.operation.name)
    for depth in reversed(range(len(frames))):
        # A method may have the name of the function that it launches.
        if bare_name(plain_function(frames[depth])) == function and frames[depth] not in launch.site.stack:
            return frames[: depth + 1]
    return ()
