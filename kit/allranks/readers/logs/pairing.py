"""Find the send that each completed receive took.

A trace records the real source and tag of a wildcard receive. A log states only the wildcard, and if its start is cut
off it may lack the send altogether. The diagnosis gets only the transfers that can be accounted for here.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from allranks.readers.logs.calls import CallHistory
from allranks.trace.logged import LoggedCall, Transfer
from allranks.trace.records import ANY

_Route = tuple[int, int]  # a message's source and tag
_Inbox = dict[_Route, deque[LoggedCall]]  # the sends to one rank that it has not yet received


@dataclass
class Pairing:
    """The transfers that can be accounted for, with their wildcards resolved, by the call that made them."""

    transfers: dict[LoggedCall, list[Transfer]] = field(default_factory=lambda: defaultdict(list))
    unpaired: int = 0  # completed receives whose send is not in the log
    counted: bool = False  # counting began with the job, or at a synchronising call
    uncounted: bool = False  # a receive waits, and it is unknown whether its message was sent


def pair(histories: Mapping[int, CallHistory], *, cut: bool) -> Pairing:
    """Pair sends with receives. `cut` says that the log is known to lack its beginning."""
    calls = {rank: history.calls for rank, history in sorted(histories.items())}
    if not cut:
        pairing = _pair_in_order(calls)
        if not pairing.unpaired:
            return replace(pairing, counted=True)

    # Messages rarely cross a synchronising call, so counting can begin again at the last one that all completed.
    starts = {rank: _last_synchronised(own) for rank, own in calls.items()}
    if None not in starts.values():
        return replace(_pair_in_order({rank: own[starts[rank] :] for rank, own in calls.items()}), counted=True)
    if len({history.file for history in histories.values()}) == 1:
        return _pair_in_order(calls, by_line=True)
    pairing = _pair_in_order(calls)
    _drop_routine_messages(pairing, calls)
    pairing.uncounted = _any_open_receive_fits_a_send(calls)
    return pairing


def _last_synchronised(calls: list[LoggedCall]) -> int | None:
    """Return the index of the last completed synchronising call."""
    for index in reversed(range(len(calls))):
        if calls[index].met_all_ranks:
            return index
    return None


def _drop_routine_messages(pairing: Pairing, calls: Mapping[int, list[LoggedCall]]) -> None:
    """Drop the messages on routes that work. Where they cannot be counted, one left over is no sign of a fault."""
    completed = {rank: _succeeded(own) for rank, own in calls.items()}
    working = set()
    for rank, own in completed.items():
        for call in own:
            for transfer in pairing.transfers[call]:
                if not transfer.sends:
                    working.add(_path(rank, transfer))
    for rank, own in completed.items():
        for call in own:
            pairing.transfers[call] = [each for each in pairing.transfers[call] if _path(rank, each) not in working]


def _succeeded(calls: list[LoggedCall]) -> list[LoggedCall]:
    return [call for call in calls if call.succeeded]


def _path(rank: int, transfer: Transfer) -> tuple[int, _Route]:
    """Return the receiver and the route of one of a rank's transfers."""
    if transfer.sends:
        return transfer.peer, (rank, transfer.tag)
    return rank, (transfer.peer, transfer.tag)


def _any_open_receive_fits_a_send(calls: Mapping[int, list[LoggedCall]]) -> bool:
    for source, own in calls.items():
        sends: set[Transfer] = set()
        for call in own:
            sends.update(_sends(call))
        for send in sends:
            peer_calls = calls.get(send.peer)
            if not peer_calls or peer_calls[-1].finished:
                continue
            if any(_accepts(receive, (source, send.tag)) for receive in peer_calls[-1].signature.transfers):
                return True
    return False


def _pair_in_order(calls: Mapping[int, list[LoggedCall]], *, by_line: bool = False) -> Pairing:
    """Give each receive the oldest send that fits. With `by_line`, that must be logged before the receive ends."""
    pairing = Pairing()
    inboxes: dict[int, _Inbox] = defaultdict(lambda: defaultdict(deque))
    for rank, own in calls.items():
        for call in own:
            for send in _sends(call):
                inboxes[send.peer][rank, send.tag].append(call)
                pairing.transfers[call].append(send)
    for rank, own in calls.items():
        for call in own:
            for receive in _receives(call):
                _pair_receive(pairing, inboxes[rank], call, receive, by_line=by_line)
    return pairing


def _pair_receive(pairing: Pairing, inbox: _Inbox, call: LoggedCall, receive: Transfer, *, by_line: bool) -> None:
    if not call.finished and call.expects_done_line:  # it still waits
        pairing.transfers[call].append(receive)
        return
    route = _take(inbox, receive, sent_before=call.end if by_line else 0)
    if route:
        source, tag = route
        pairing.transfers[call].append(receive._replace(peer=source, tag=tag))
        call.finished = True
    elif call.finished:
        pairing.unpaired += 1
    else:  # it has no "done" line by its spelling, and there is nothing to receive
        pairing.transfers[call].append(receive)


def _sends(call: LoggedCall) -> list[Transfer]:
    return [transfer for transfer in call.signature.transfers if transfer.sends]


def _receives(call: LoggedCall) -> list[Transfer]:
    """Return the receives of a call. One whose arguments are lost accepts any message."""
    signature = call.signature
    if signature.items is None and signature.name in ("Recv", "Sendrecv"):
        return [Transfer(sends=False, peer=ANY, tag=ANY, items=0)]
    return [transfer for transfer in signature.transfers if not transfer.sends]


def _accepts(receive: Transfer, route: _Route) -> bool:
    source, tag = route
    if receive.sends:
        return False
    return receive.peer in (ANY, source) and receive.tag in (ANY, tag)


def _take(inbox: _Inbox, receive: Transfer, sent_before: int) -> _Route | None:
    """Remove the oldest send that the receive accepts, and return its route. A `sent_before` of 0 sets no limit."""
    route = receive.peer, receive.tag
    if ANY in route:
        accepted = [candidate for candidate in inbox if _accepts(receive, candidate)]
        if not accepted:
            return None
        route = min(accepted, key=lambda candidate: inbox[candidate][0].start)
    elif route not in inbox:
        return None
    sends = inbox[route]
    if sent_before and sends[0].start > sent_before:
        return None
    sends.popleft()
    if not sends:
        del inbox[route]
    return route
