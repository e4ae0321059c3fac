"""What NCCL's own counts show of ranks that are inside a program on GPUs.

A count rises when a host launches a collective, and a host runs ahead of its GPU. So equal counts prove nothing, while
a lower count that stays put shows who has never launched a call that others have. Sends and receives are not counted.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from allranks.diagnosis.grouping import group_by
from allranks.english import counted, label, listed
from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries.nccl import NcclCount, NcclMember, NcclStatus

_MOST_SHOWN = 4

_LIMITS = "It counts what a host has launched, not what a GPU has finished, and no sends or receives."
_IF_SILENT = "That process is frozen or dead, or its host has left the network. Look at it, and at that host's dmesg."
_IF_BEHIND = (
    "Look at what holds it before that collective: a host callback, or a while_loop or cond whose condition differs "
    "between ranks. If there is none, look at its GPU with nvidia-smi, and for Xid errors in its host's dmesg."
)

_Uneven = Sequence[NcclCount]  # of one operation in one communicator, the lowest first


@dataclass(frozen=True)
class NcclReading:
    sentences: Sequence[str] = ()
    finding: str = ""  # completes a summary, where the counts single somebody out
    culprits: tuple[int, ...] = ()  # those of them that are known as ranks
    advice: str = ""


def read_nccl(cell: Cell) -> NcclReading:
    """Return what the RAS service has said, if a rank's was asked."""
    statuses = [seen.nccl for seen in cell.ranks.values() if seen.nccl and _is_current(seen, seen.nccl)]
    if not statuses:
        return NcclReading()
    status = max(statuses, key=lambda status: len(status.answers))
    if len(status.answers) != 2:
        return NcclReading([f"NCCL's RAS service was asked for its counts, but {status.failure}."])

    first, second = status.answers
    names = _Names(cell)
    if silent := set(first.silent) & set(second.silent):
        sentence = f"NCCL's RAS service got no answer from {names.of(silent)}, in two queries."
        return NcclReading([sentence], f"NCCL gets no answer from {names.of(silent)}", names.ranks(silent), _IF_SILENT)
    if first.counts != second.counts:
        return NcclReading([f"NCCL's counts changed within {status.seconds:g} s, so collectives are still launched."])
    uneven = _uneven(second.counts)
    if not uneven:
        return NcclReading([f"NCCL's counts of collectives are equal on all ranks, which proves nothing. {_LIMITS}"])

    rows = [f"  {_in_words(counts, names)}" for counts in uneven[:_MOST_SHOWN]]
    heading = f"NCCL's counts differ, and stayed the same for {status.seconds:g} s. {_LIMITS}"
    sentences = ["\n".join([heading, *rows])]
    behind = _only_behind(uneven)
    if not behind:
        return NcclReading(sentences)
    lowest = next(counts[0] for counts in uneven if behind.intersection(counts[0].members))
    finding = f"{names.of(behind)} never launched NCCL's {lowest.operation} {lowest.launched + 1}"
    return NcclReading(sentences, finding, names.ranks(behind), _IF_BEHIND)


def _is_current(seen: RankCell, status: NcclStatus) -> bool:
    """Whether the rank that asked has not begun or ended a call since."""
    return bool(status.time >= max(seen.events["start"].max(initial=0), seen.events["end"].max(initial=0)))


def _uneven(counts: Sequence[NcclCount]) -> list[_Uneven]:
    groups = group_by(counts, lambda count: (count.communicator, count.operation))
    return [group for group in groups.values() if len(group) > 1]


def _only_behind(uneven: Sequence[_Uneven]) -> set[NcclMember]:
    """Return the GPUs that are the last in some count, and ahead in none.

    One that is ahead anywhere may only be waiting there. Where most are behind, the few may have launched too much.
    """
    last: list[set[NcclMember]] = []
    ahead: set[NcclMember] = set()
    are_all_listed = True
    for lowest, *higher in uneven:
        if lowest.size <= sum(count.size for count in higher):
            last.append(set(lowest.members))
        for count in higher:
            ahead.update(count.members)
            are_all_listed &= len(count.members) == count.size
    are_always_the_same = len(last) == len(uneven) and all(members == last[0] for members in last)
    if not (are_all_listed or are_always_the_same):
        return set()
    return set().union(*last) - ahead


def _in_words(counts: _Uneven, names: _Names) -> str:
    parts = []
    for count in counts[:_MOST_SHOWN]:
        who = names.of(count.members) if count.members else counted(count.size, "GPU")
        parts.append(f"{count.launched:,} on {who}")
    if len(counts) > _MOST_SHOWN:
        parts.append(f"up to {counts[-1].launched:,} on the others")
    size = sum(count.size for count in counts)
    return f"{counts[0].operation} among {size} GPUs: {'; '.join(parts)}"


class _Names:
    """Gives NCCL's processes their ranks. In containers all may have the same pid, and then the address decides."""

    def __init__(self, cell: Cell) -> None:
        self._has_all_ranks = len(cell.ranks) == cell.size
        self._by_pid: dict[int, list[RankCell]] = defaultdict(list)
        for seen in cell.ranks.values():
            self._by_pid[seen.nccl_process.pid if seen.nccl_process else seen.pid].append(seen)

    def _rank_of(self, member: NcclMember) -> int | None:
        alike = self._by_pid[member.pid]
        if len(alike) == 1 and self._has_all_ranks:
            return alike[0].rank
        fitting = [seen for seen in alike if seen.nccl_process and member.host in seen.nccl_process.addresses]
        if not fitting:  # a rank whose host is lost could not note its addresses
            fitting = [seen for seen in alike if not seen.nccl_process]
        return fitting[0].rank if len(fitting) == 1 else None

    def ranks(self, members: Collection[NcclMember]) -> tuple[int, ...]:
        return tuple(sorted({rank for rank in map(self._rank_of, members) if rank is not None}))

    def of(self, members: Collection[NcclMember]) -> str:
        """Write the ranks, and the processes that are none of the cell's. A single GPU is named too."""
        words = []
        if ranks := self.ranks(members):
            words.append(label(ranks))
        unknown = {f"process {member.pid} on {member.host}" for member in members if self._rank_of(member) is None}
        text = listed([*words, *sorted(unknown)])
        [first, *others] = members
        if first.gpu is not None and not others:
            text += f" (GPU {first.gpu})"
        return text
