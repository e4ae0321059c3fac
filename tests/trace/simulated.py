"""Seeded long jobs with one planted fault, played through on paper as far as MPI or JAX would let them get."""

import random
from collections import Counter
from dataclasses import dataclass, replace

from allranks.trace.records import State
from tests.made_up import Job

FAULTS = ("shape", "shapes", "skip", "extra", "swap", "stall", "crash", "error", "stop", "tag", "lost message")
HEALTHY = ("finished", "running")


@dataclass(frozen=True)
class Step:
    kind: str  # mpi, launch, barrier, send, receive, compile; or stall, crash, error, after which nothing comes
    line: int = 0
    members: tuple[int, ...] = ()
    count: int = 4
    peer: int = -1
    tag: int = 0


def simulate(seed, fault):
    """Return the job's cell."""
    dice = random.Random(seed)
    width = dice.choice([2, 3])
    size = width * dice.choice([2, 3, 4])
    programs = _programs(dice, size, width)
    if fault in FAULTS:
        for rank in dice.sample(range(size), size // 2 if fault == "shapes" else 1):
            _plant(dice, programs[rank], fault)
    player = _Player(programs, queue=dice.choice([0, 0, 3, 40]))
    player.play()
    if fault == "running":  # each rank's files were copied at another moment
        for rows in player.job.rows.values():
            del rows[len(rows) - dice.randrange(len(rows) // 2) :]
            rows[-1].update(dice.choice([{}, {"state": State.ENTERED, "end": 0}]))
        return player.job.set(range(size), returned=None, ended=False).cell()
    return player.job.cell(after=60)


def _programs(dice, size, width):
    """A loop on a grid of ranks. Some statements run in every pass, some rarely, and some only in the first."""
    meeting = dice.choice(["mpi", "mpi", "launch"])
    kinds = [meeting] * 4 + ["compile", "barrier" if meeting == "launch" else "shift"] * 2
    body = [(meeting, dice.choice(["world", "row"]), 1)]
    for _ in range(dice.randint(0, 5)):
        body.append((dice.choice(kinds), dice.choice(["world", "row", "column"]), dice.choice([1, 1, 1, 7, 1000])))
    dice.shuffle(body)
    passes, programs = dice.randint(30, 60), []
    for rank in range(size):
        groups = {
            "world": tuple(range(size)),
            "row": tuple(other for other in range(size) if other // width == rank // width),
            "column": tuple(range(rank % width, size, width)),
        }
        program = []
        for number in range(passes):
            for line, (kind, group, period) in enumerate(body, 1):
                if number % period:
                    continue
                if kind == "shift":
                    program.append(Step("send", line, peer=(rank + 1) % size, tag=line))
                    program.append(Step("receive", line, peer=(rank - 1) % size, tag=line))
                else:
                    program.append(Step(kind, line, groups[group], count=line))
        programs.append([*program, Step(meeting, 20, groups["world"], count=20)])
    return programs


def _plant(dice, program, fault):
    wanted = ("send",) if fault in ("tag", "lost message") else ("mpi", "launch")
    places = [index for index, step in enumerate(program[:-1]) if step.kind in wanted]
    if not places:
        return
    at = dice.choice(places)
    step = program[at]
    if fault in ("shape", "shapes"):
        program[at] = replace(step, count=dice.randint(50, 52))
    elif fault == "tag":
        program[at] = replace(step, tag=99)
    elif fault in ("skip", "lost message"):
        del program[at]
    elif fault == "extra":
        program.insert(at, replace(step, line=30, count=30))
    elif fault == "swap":
        program[at : at + 2] = program[at + 1], step
    else:
        program[at:] = [] if fault == "stop" else [Step(fault)]


class _Player:
    """A collective ends once all members have come to its position, equal or not. A send does not wait."""

    def __init__(self, programs, queue):
        self.programs, self.queue = programs, queue  # `queue` launches may be in flight behind one that waits
        self.job = Job(len(programs), timeout=10)
        self.arrivals = Counter()  # by rank and group
        self.mail = Counter()  # by source, target and tag

    def play(self):
        ranks = [self._run(rank, program) for rank, program in enumerate(self.programs)]
        before, done = None, []
        while done != before:
            before, done = done, [next(rank) for rank in ranks]
        for rank, program in enumerate(self.programs):
            self._record(rank, program, done[rank])

    def _run(self, rank, program):
        """Yields the number of steps that are done, whenever the rank cannot go on."""
        for done, step in enumerate(program):
            group = step.kind, step.members, step.line if step.kind == "barrier" else 0
            self.arrivals[rank, group] += 1
            while not self._can_end(rank, step, group):
                yield done
            if step.kind == "send":
                self.mail[rank, step.peer, step.tag] += 1
            elif step.kind == "receive":
                self.mail[step.peer, rank, step.tag] -= 1
        while True:
            yield len(program)

    def _can_end(self, rank, step, group):
        if step.kind in ("mpi", "launch", "barrier"):
            return all(self.arrivals[member, group] >= self.arrivals[rank, group] for member in step.members)
        if step.kind == "receive":
            return self.mail[step.peer, rank, step.tag] > 0
        return step.kind in ("send", "compile")

    def _record(self, rank, program, done):
        for step in program[:done]:
            self._add(rank, step, State.DONE)
        if done == len(program):
            self.job.end([rank])
        elif program[done].kind == "crash":
            self.job.dies([rank])
        elif program[done].kind == "error":
            self.job.raises([rank])
        elif program[done].kind == "launch" and self.queue:
            for step in program[done : done + self.queue]:
                if step.kind not in ("launch", "compile"):
                    break
                self._add(rank, step, State.PENDING if step.kind == "launch" else State.DONE)
        elif program[done].kind != "stall":
            self._add(rank, program[done], State.ENTERED)

    def _add(self, rank, step, state):
        job, common = self.job, {"line": step.line, "state": state}
        if step.kind == "mpi":
            job.mpi([rank], count=step.count, members=step.members, **common)
        elif step.kind == "launch":
            job.launch([rank], shape=f"f32[{step.count}]", members=step.members, **common)
        elif step.kind == "barrier":
            job.barrier([rank], f"sync {step.line}", members=step.members, **common)
        elif step.kind == "compile":
            job.compile([rank], **common)
        else:
            getattr(job, step.kind)(rank, step.peer, step.tag, **common)
