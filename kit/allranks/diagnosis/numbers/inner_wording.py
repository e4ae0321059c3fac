"""Put a difference that begins at an operation inside a launch into words."""

from __future__ import annotations

from collections.abc import Iterator

from allranks.diagnosis.faults import Explanation
from allranks.diagnosis.numbers import patterns
from allranks.diagnosis.numbers.inner_values import InnerValue
from allranks.diagnosis.numbers.inside import Blame, Ground, Interior
from allranks.diagnosis.numbers.launches import Excess
from allranks.diagnosis.numbers.pairs import CallPair
from allranks.diagnosis.numbers.wording import Names, how_far, indented, quoted, result_sentences
from allranks.english import listed
from allranks.trace import operations
from allranks.trace.entries.base import Frame, at_line
from allranks.trace.entries.numbers import Node

_PARTIAL = "Combine the devices' values first, with psum or pmean over the axis that is split."
_IN_MAP = (
    "Within shard_map each device sees only its own shard. Check what this line needs from the others: a sum or a mean "
    "over all shards, a neighbour's rows, or the shard's offset."
)
_SUM_OR_MEAN = (
    "A factor that follows the number of devices mostly comes from a sum where a mean was meant, or the reverse."
)
_DEPENDS = "Look for what this line takes from the number of devices, or from the process's index."

_AS_CALLED = {"psum2": "psum", "psum_invariant": "psum", "reduce_scatter": "psum_scatter", "add_any": "add"}

# How a value that is blamed relates to the first that is known to differ. Each ends with that value's name.
_GROUNDS = {
    Ground.ITSELF: "Its inputs agree. Its result {shape}",
    Ground.FIRST_KNOWN: "Its inputs have no like in the first run, from {unlike} on. Its result {shape}",
    Ground.BEFORE: "Its inputs agree, and what it makes of them has no like in the first run. But {seen}",
    Ground.RETURNED: "shard_map returns this as if it were the same on all devices. That result {shape}",
    Ground.STAGE: "Up to here the last device has values that the first run has too, but not this one. Then {seen}",
    Ground.WHOLE_MAP: "From {unlike} on, its values have no like in the first run. But {seen}",
}


def name_of_operation(node: Node) -> str:
    name = _AS_CALLED.get(node.operation, node.operation)
    if node.within and node.within != name:
        name = f"{name} of {node.within}"
    if node.is_backward:
        return f"{name} in the backward pass"
    return name


def place_of_blame(blame: Blame, pair: CallPair) -> Frame | None:
    if blame.ground is Ground.WHOLE_MAP:
        return blame.origin.node.mapped_at
    return blame.origin.node.frame or blame.origin.used_at or pair.second.frame


def explain_operation(excess: Excess, interior: Interior, blame: Blame, names: Names) -> Explanation:
    seen, origin, pair = blame.seen, blame.origin, excess.pair
    operation = "shard_map" if blame.ground is Ground.WHOLE_MAP else name_of_operation(origin.node)
    sentences = list(_value_sentences(interior, blame, names))
    partial = [operand for operand in seen.operands if interior.match(operand).is_partial]
    if partial and origin is seen:
        how = interior.match(partial[0]).is_partial
        source = _with_place(partial[0].node)
        sentences.append(f"Its operand from {source} is each device's own: only the {how} over the devices agrees.")

    if origin.node.operation == operations.CONSTANT or _has_other_constant(interior, seen):
        advice = _DEPENDS
    elif any("exactly" in sentence for sentence in sentences):
        advice = _SUM_OR_MEAN
    elif partial and seen.node.operation not in operations.COLLECTIVES:
        advice = _PARTIAL
    elif origin.node.mesh:
        advice = _IN_MAP
    else:
        advice = _DEPENDS
    details = [*quoted(place_of_blame(blame, pair)), *indented(sentences)]
    details += ["", "That is in the launch at", *quoted(pair.second.frame)]
    details += indented(result_sentences(excess, names, with_patterns=False))
    return Explanation(f"the runs first differ in {pair.title}, in {operation}", (), details, advice)


def _has_other_constant(interior: Interior, value: InnerValue) -> bool:
    other = interior.match(value).other
    return other is not None and other.node.literals != value.node.literals


def _with_place(node: Node) -> str:
    return f"{name_of_operation(node)}{at_line(node.frame)}"


def _value_sentences(interior: Interior, blame: Blame, names: Names) -> Iterator[str]:
    seen, match = blame.seen, interior.match(blame.seen)
    if match.other is None or match.first is None or match.second is None:
        yield "Its inputs agree. From here on the values have no like in the first run, up to the launch's result."
        return
    shape = match.other.node.shape
    opening = _GROUNDS[blame.ground].format(
        shape=shape,
        seen=f"the result {shape} of {_with_place(seen.node)}",
        unlike=_with_place((blame.unlike or [seen])[0].node),
    )
    if seen.node.operation == operations.CONSTANT:
        opening = f"The function closes over an array {shape}, which"
    yield f"{opening} {how_far(match.first, match.second, match.size, match.allowance, names)}"
    if seen.occurrence:
        yield f"That is in pass {seen.occurrence:,} of its loop (from 0)."
    if _has_other_constant(interior, seen):
        first, second = (listed(each.literals) or "none" for each in (match.other.node, seen.node))
        yield f"Its constant is {first} in the first run, and {second} in the second."
    yield from patterns.of_array(match.first, match.second, match.allowance, shape)
