"""The ranks' debuggers as the notebook sees them: which are paused, what they replied, and what they may launch."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from typing import Any

from allranks.cluster.links.ranks import Ranks
from allranks.cluster.output.screens import labelled
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.waiting.graph import WaitGraph
from allranks.diagnosis.waiting.waits import Wait
from allranks.english import label, subject
from allranks.protocol.agent import DebugCommand, Decision, RestartWaits, Sync
from allranks.protocol.prompt import Paused, Proposal, Resumed
from allranks.ranges import alike

# After one rank has come to a breakpoint, the others have this long to come to one too.
_ARRIVAL_SECONDS = 3.0
_STEP_SECONDS = 5.0  # or to end their step: it may wait for a paused rank in a way that is not traced
_COMPILING_SECONDS = 60.0
# A rank that waits for a peer may still answer, if it is only its device that waits.
_REPLY_SECONDS = 0.5


class Debuggers:
    """Follows the events of the debuggers during one cell, or one post-mortem."""

    def __init__(self, ranks: Ranks, number: int, futures: Mapping[int, Future[Any]]) -> None:
        self._ranks, self._agents = ranks, ranks.agents
        self._number, self._futures = number, futures
        self.paused: set[int] = set()  # they wait for a command
        self._evaluating: set[int] = set()
        self.stepping: set[int] = set()
        self._proposals: dict[int, Proposal] = {}
        self._replies: dict[int, str] = {}
        self._refusals: list[str] = []
        self._arrived_at = self._sent_at = 0.0

    @property
    def are_active(self) -> bool:
        """Whether some rank is inside its debugger, so that its peers' waits mean nothing."""
        self._read_events()
        return bool(self.paused or self._evaluating)

    @property
    def unfinished(self) -> set[int]:
        return self._ranks.still_owing(self._futures)

    def send(self, ranks: Collection[int], line: str) -> None:
        """Give a command to these ranks' debuggers."""
        self.expect(ranks)
        self._agents.order(self._futures, RestartWaits())  # first, since the command may let the cell run to its end
        self._agents.order(ranks, DebugCommand(line))

    def expect(self, ranks: Collection[int]) -> None:
        """Note that these ranks owe a reply."""
        self.paused.difference_update(ranks)
        self._evaluating.update(ranks)
        self._sent_at = time.monotonic()

    def forget(self) -> None:
        """Count no rank as paused any more, since the prompt has been closed."""
        self._read_events()
        self.paused.clear()
        self._replies.clear()

    def are_settled(self) -> bool:
        """Whether each rank has paused, ended, or come to wait for a peer. This decides on their proposals too."""
        self._read_events()
        moving = self.unfinished - self.paused - self._proposals.keys() - self._agents.silent
        compiling: set[int] = set()
        if moving:
            graph = self._graph()
            if time.monotonic() - self._sent_at > _REPLY_SECONDS:
                moving -= _waits_for_peers(graph).keys()
            compiling = {rank for rank, now in graph.activities.items() if now.compiling}
        if moving & self._evaluating:
            return False
        if self._proposals:
            self._decide()
            return False
        if not moving:
            return True

        patience = _ARRIVAL_SECONDS
        if moving & compiling:
            patience = _COMPILING_SECONDS
        elif moving & self.stepping:
            patience = _STEP_SECONDS
        return time.monotonic() - self._arrived_at > patience

    def take_replies(self) -> str:
        """Each reply once for the ranks that gave it, and why any collective was refused."""
        replies = {rank: reply.rstrip("\n") for rank, reply in self._replies.items() if reply.strip()}
        text = ""
        for ranks in alike(replies):
            text += labelled(ranks, replies[ranks[0]])
        text += "".join(self._refusals)
        self._replies, self._refusals = {}, []
        return text

    def waits(self) -> dict[int, Wait]:
        """The waits for a peer of those ranks that are not paused."""
        others = self.unfinished - self.paused
        if not others:
            return {}
        return {rank: wait for rank, wait in _waits_for_peers(self._graph()).items() if rank in others}

    def _read_events(self) -> None:
        events = self._agents.debugger_events
        while not events.empty():
            rank, event = events.get()
            if isinstance(event, Proposal):
                self._proposals[rank] = event
                continue
            self._replies[rank] = self._replies.get(rank, "") + event.reply
            if rank not in self._evaluating:
                self._arrived_at = time.monotonic()
            self._evaluating.discard(rank)
            self.stepping.discard(rank)
            match event:
                case Paused():
                    self.paused.add(rank)
                case Resumed(is_stepping=True):
                    self.stepping.add(rank)
        if self.paused or self._evaluating or self.stepping:
            unfinished = self.unfinished
            for ranks in (self.paused, self._evaluating, self.stepping):
                ranks &= unfinished

    def _graph(self) -> WaitGraph:
        self._agents.order(self._futures, Sync())
        return Evidence(self._agents.cell(self._number, past_cut=True)).graph

    def _decide(self) -> None:
        """Let each collective go ahead that all its members propose. If there is none, refuse all proposals.

        Otherwise the rest stay open, since ranks that go ahead may yet join them.
        """
        waiting = _waits_for_peers(self._graph())
        groups = alike(self._proposals)
        decided = []
        for ranks in groups:
            if self._proposals[ranks[0]].members == set(ranks) - waiting.keys():
                decided += ranks
        go = bool(decided)
        if not go:
            self._refusals.append(self._refusal(groups[0], waiting))
            decided = sorted(self._proposals)
        for rank in decided:
            del self._proposals[rank]
        self._agents.order(decided, Decision(go=go))
        self._sent_at = time.monotonic()

    def _refusal(self, ranks: list[int], waiting: Collection[int]) -> str:
        members = self._proposals[ranks[0]].members
        if absent := members - self._proposals.keys():
            reason = f"{subject(absent, 'does', 'do')} not take part"
            if absent <= self.paused:
                reason += ". After `ranks all`, give a command that is the same on each"
        elif behind := members.intersection(waiting):
            reason = f"{subject(behind, 'has', 'have')} yet to finish an earlier one"
        else:
            reason = "they would launch different ones"
        return f"Refused: this needs a collective of {label(members)}, and {reason}.\n"


def _waits_for_peers(graph: WaitGraph) -> dict[int, Wait]:
    waits = {}
    for wait in graph.live:
        if wait.background or wait.call.end:
            continue
        if wait.missing:
            waits[wait.rank] = wait
    return waits
