"""Find the send that each completed receive took. A log states only the wildcard, and may lack the send."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from allranks.logs.calls import SYNCHRONISING, History, LoggedCall, Transfer
from allranks.trace.records import ANY

_Inbox = dict[tuple[int, int], deque[LoggedCall]]  # the sends to one rank, by source and tag


@dataclass
class Pairing:
    # The transfers that can be accounted for, with wildcards resolved, by the call that made them.
    transfers: dict[LoggedCall, list[Transfer]] = field(default_factory=lambda: defaultdict(list))
    unpaired: int = 0  # completed receives whose send is not in the log
    uncounted: bool = False  # a receive waits, and it is unknown whether its message was sent


def pair(histories: Mapping[int, History], *, cut: bool) -> Pairing:
    """With `cut`, the log is known to lack its beginning."""
    calls = {rank: history.calls for rank, history in sorted(histories.items())}
    if not cut and not (pairing := _in_order(calls)).unpaired:
        return pairing
    meetings = {rank: _last_meeting(own) for rank, own in calls.items()}
    if min(meetings.values(), default=0) >= 0:
        # Messages rarely cross a synchronising call, so counting can begin again at the last that all completed.
        return _in_order({rank: own[meetings[rank] :] for rank, own in calls.items()})
    if len({history.file for history in histories.values()}) == 1:
        return _in_order(calls, by_line=True)
    pairing = _in_order(calls)
    sent = {(t.peer, rank, t.tag) for rank, own in calls.items() for c in own for t in c.signature.transfers if t.sends}
    for target, source, tag in sent:
        last = calls[target][-1] if calls.get(target) else None
        if last and not last.finished:
            pairing.uncounted |= any(_accepts(receive, source, tag) for receive in last.signature.transfers)
    return pairing


def _last_meeting(calls: list[LoggedCall]) -> int:
    return max(
        (i for i, call in enumerate(calls) if call.finished and call.signature.name in SYNCHRONISING), default=-1
    )


def _accepts(receive: Transfer, source: int, tag: int) -> bool:
    return not receive.sends and receive.peer in (ANY, source) and receive.tag in (ANY, tag)


def _in_order(calls: Mapping[int, list[LoggedCall]], *, by_line: bool = False) -> Pairing:
    """With `by_line`, a receive cannot have taken a send that is written after it."""
    pairing = Pairing()
    inboxes: dict[int, _Inbox] = defaultdict(lambda: defaultdict(deque))
    for rank, own in calls.items():
        for call in own:
            for send in (transfer for transfer in call.signature.transfers if transfer.sends):
                inboxes[send.peer][rank, send.tag].append(call)
                pairing.transfers[call].append(send)
    for rank, own in calls.items():
        for call in own:
            lost = call.signature.items is None and call.signature.name in ("Recv", "Sendrecv")
            receives = [Transfer(False, ANY, ANY, 0)] if lost else [t for t in call.signature.transfers if not t.sends]
            for receive in receives:
                if not call.finished and call.expects_done_line:
                    pairing.transfers[call].append(receive)
                elif route := _take(inboxes[rank], receive, call.end if by_line else 0):
                    pairing.transfers[call].append(receive._replace(peer=route[0], tag=route[1]))
                    call.finished = True
                elif call.finished:
                    pairing.unpaired += 1
                else:  # a spelling without "done" lines, and nothing to receive
                    pairing.transfers[call].append(receive)
    return pairing


def _take(inbox: _Inbox, receive: Transfer, before: int) -> tuple[int, int] | None:
    exact = receive.peer, receive.tag
    routes = [route for route in inbox if _accepts(receive, *route)] if ANY in exact else inbox.keys() & {exact}
    route = min(routes, key=lambda route: inbox[route][0].start, default=None)
    if route is None or 0 < before < inbox[route][0].start:
        return None
    inbox[route].popleft()
    if not inbox[route]:
        del inbox[route]
    return route
