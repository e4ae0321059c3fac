"""After a verdict: which variables are out of step, and which of those `%ranks sync` may overwrite.

The ranks say what each variable was before the cell, and is now. The source only says which of them the ranks may have
worked on unevenly, since a rank's own data differs in any case.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from allranks.cluster.links.ranks import Ranks
from allranks.cluster.variables.ownership import own_variables
from allranks.cluster.variables.stops import Stack, Stops
from allranks.cluster.variables.variable import Variable
from allranks.protocol.variables import Change, GetChanges
from allranks.ranges import alike
from allranks.source.effects import Effect, effects
from allranks.trace.cell import Cell
from allranks.views.text import table

_MOST_LISTED = 8
_SECONDS = 20


@dataclass
class Skew:
    """The variables that a cell has left out of step, each with a few words on its state."""

    parting: str = ""
    shared: dict[str, str] = field(default_factory=dict)  # what `%ranks sync` takes by default
    spared: dict[str, str] = field(default_factory=dict)  # what it must leave alone
    unchecked: list[str] = field(default_factory=list)  # nothing speaks against them, or for them

    def __bool__(self) -> bool:
        return bool(self.shared or self.spared or self.unchecked)

    def text(self) -> str:
        lines = []
        if self.shared:
            lines.append(f"These variables are out of step:\n{_listed(self.shared)}")
            lines.append("Set them up again, or give all ranks the host values of rank 0 with `%ranks sync`.")
        opening = f"All ranks are free, but {self.parting}. " if self.parting else "All ranks are free. "
        return opening + "\n".join(lines + self.left_alone())

    def left_alone(self) -> list[str]:
        lines = []
        if self.spared:
            lines.append("These may be out of step, but each rank may need its own, so `%ranks sync` leaves them:")
            lines.append(_listed(self.spared))
            lines.append("To set one up again, run the code that created it on all ranks.")
        if self.unchecked:
            lines.append(f"Whether these are in step could not be checked: {', '.join(self.unchecked)}.")
        return lines


def _listed(rows: Mapping[str, str]) -> str:
    listed = table(list(rows.items())[:_MOST_LISTED])
    if len(rows) > _MOST_LISTED:
        listed += f"\n  and {', '.join(list(rows)[_MOST_LISTED:])}"
    return listed


def find_skew(ranks: Ranks, cell: Cell, stacks: Mapping[int, Stack], *, at_a_call: bool) -> Skew:
    """`at_a_call` says that a refusal or an error stopped the ranks, and not an Interrupt at any moment."""
    if not any(stacks.values()):
        return Skew()
    stops, variables = Stops(cell, stacks), _variables(ranks, stacks)
    statements = list(effects(stops.cell.body, stops.loops))
    own = own_variables(variables, (effect for _, effect in statements))
    common = {name for name, each in variables.items() if each.differs and each.is_whole and name not in own}

    uneven = []
    # Ranks that wait at one call are level, unless a value that they have in common shows otherwise.
    if common or not (at_a_call and stops.are_level):
        for statement, effect in statements:
            if statement in stops.uneven:
                uneven.append(effect)
            elif statement in stops.begun:
                uneven.append(Effect(effect.names, stores=effect.stores, uses=effect.uses))
    # Ranks on one line would agree on a variable if it were a matter of progress.
    for side in alike(stacks) if stops.parting else ():
        common = {name for name in common if not variables[name].differs_among(side)}
    return _judge(variables.values(), _all_effects(uneven, variables), common, stops.parting)


def _judge(variables: Iterable[Variable], uneven: Effect, common: set[str], parting: str) -> Skew:
    """`uneven` is what only some ranks may have done. The `common` variables hold nothing of a rank's own."""
    skew = Skew(parting)
    for variable in variables:
        name, is_touched = variable.name, variable.is_touched_by(uneven)
        has_drifted = variable.differs and variable.may_have_changed
        is_stored = is_touched and (name in uneven.binds or name in uneven.stores)
        is_hidden = variable.is_unread or variable.has_new_unread_arrays
        if has_drifted and is_touched and name in common and variable.can_be_copied:
            skew.shared[name] = variable.difference()
        elif has_drifted and (is_touched or variable.was_equal):
            skew.spared[name] = variable.difference()
        elif is_stored and variable.has_new_unread_arrays and variable.has_shards:
            skew.spared[name] = "sharded; some ranks may have updated their shards"
        elif is_touched and variable.is_unread and variable.has_iterator:
            skew.spared[name] = "some ranks may have advanced it further"
        elif (is_touched and is_hidden) or (variable.has_iterator and (variable.is_unread or has_drifted)):
            skew.unchecked.append(name)
    return skew


def _variables(ranks: Ranks, members: Iterable[int]) -> dict[str, Variable]:
    answers = ranks.call(GetChanges(), members, seconds=_SECONDS)
    variables = {}
    for name in sorted({name for answer in answers.values() for name in answer.by_path}):
        changes = {rank: answer.by_path.get(name, Change()) for rank, answer in answers.items()}
        variables[name] = Variable(name, changes)
    return variables


def _all_effects(statements: list[Effect], variables: Mapping[str, Variable]) -> Effect:
    """Of these statements, and of the user's code that they can reach."""
    total, queue = Effect(), list(statements)
    while queue:
        effect = queue.pop()
        for name in (effect.names - total.names) & variables.keys():
            if code := variables[name].code:
                queue.append(code)
        total.names |= effect.names
        total.binds |= effect.binds
        total.stores |= effect.stores
        total.uses |= effect.uses
    return total
