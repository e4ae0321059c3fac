"""After a verdict: which variables are out of step, and which of those `%ranks sync` may overwrite.

The ranks say what each variable was before the cell, and is now. The source only says which of them the ranks may have
worked on unevenly, since a rank's own data differs in any case.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from allranks.cluster.links.ranks import Ranks
from allranks.cluster.variables.ownership import own_variables
from allranks.cluster.variables.stops import Stack, Stops
from allranks.cluster.variables.variable import Variable
from allranks.protocol.variables import GetChanges, VariableChange
from allranks.ranges import alike
from allranks.source.effects import Effect, effects
from allranks.trace.cell import Cell
from allranks.views.text import table

_MOST_LISTED = 8
_SECONDS = 20


@dataclass
class Skew:
    """The variables that a cell has left out of step, each with a few words on its state."""

    where_stopped: str = ""  # in words; empty if all ranks stand on the same lines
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
        opening = "All ranks are free. "
        if self.where_stopped:
            opening = f"All ranks are free, but {self.where_stopped}. "
        return opening + "\n".join(lines + self.left_alone())

    def left_alone(self) -> list[str]:
        """The lines on the variables that `%ranks sync` does not take."""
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
    """Ask the ranks what the cell did to their variables, and sort those that may be out of step.

    Args:
        ranks: The live ranks, all of which must be free.
        cell: The cell that was stopped.
        stacks: Where each rank was stopped; empty for one that came to the end.
        at_a_call: Whether a refusal or an error stopped the ranks, and not an Interrupt at any moment.
    """
    if not any(stacks.values()):
        return Skew()
    stops = Stops(cell, stacks)
    variables = _variables(ranks, stacks)
    statements = list(effects(stops.tree.body, stops.loops))
    own = own_variables(variables, [effect for _, effect in statements])
    common = set()  # they differ, though they hold nothing of a rank's own
    for name in variables.keys() - own:
        if variables[name].differs and variables[name].is_whole:
            common.add(name)

    # Ranks that wait at one call are level, unless a value that they have in common shows otherwise.
    are_level = at_a_call and stops.are_level and not common
    uneven = Effect()
    if not are_level:
        uneven = _all_effects(_uneven_effects(statements, stops), variables)
    if stops.description:  # ranks on one line would agree on a variable if it were a matter of progress
        for side in alike(stacks):
            common = {name for name in common if not variables[name].differs_among(side)}

    skew = Skew(stops.description)
    for name, variable in variables.items():
        _sort_into(skew, variable, uneven, is_common=name in common)
    return skew


def _uneven_effects(statements: Iterable[tuple[ast.stmt, Effect]], stops: Stops) -> list[Effect]:
    """What only some ranks may have done."""
    uneven = []
    for statement, effect in statements:
        if statement in stops.uneven:
            uneven.append(effect)
        elif statement in stops.begun:  # it has bound nothing yet
            uneven.append(Effect(effect.names, stores=effect.stores, uses=effect.uses))
    return uneven


def _sort_into(skew: Skew, variable: Variable, uneven: Effect, *, is_common: bool) -> None:
    name = variable.name
    is_touched = variable.is_touched_by(uneven)
    if variable.differs and variable.may_have_changed:
        if is_touched and is_common and variable.can_be_copied:
            skew.shared[name] = variable.difference()
        elif is_touched or variable.was_equal:
            skew.spared[name] = variable.difference()
        elif variable.has_iterator:
            skew.unchecked.append(name)
        return

    # No difference was seen, but one may be hidden in what could not be read.
    is_unread_iterator = variable.is_unread and variable.has_iterator
    if not is_touched:
        if is_unread_iterator:
            skew.unchecked.append(name)
        return
    has_new_shards = variable.has_new_unread_arrays and variable.has_shards
    if has_new_shards and name in uneven.binds | uneven.stores:
        skew.spared[name] = "sharded; some ranks may have updated their shards"
    elif is_unread_iterator:
        skew.spared[name] = "some ranks may have advanced it further"
    elif variable.is_unread or variable.has_new_unread_arrays:
        skew.unchecked.append(name)


def _variables(ranks: Ranks, members: Iterable[int]) -> dict[str, Variable]:
    answers = ranks.call(GetChanges(), members, seconds=_SECONDS)
    names: set[str] = set()
    for answer in answers.values():
        names.update(answer.by_path)
    variables = {}
    for name in sorted(names):
        changes = {rank: answer.by_path.get(name, VariableChange()) for rank, answer in answers.items()}
        variables[name] = Variable(name, changes)
    return variables


def _all_effects(statements: list[Effect], variables: Mapping[str, Variable]) -> Effect:
    """Sum up the effects of these statements, and of the user's code that they can reach."""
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
