"""Record, and guard, every launch of a program that communicates."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from threading import get_ident

import jax

from allranks.arrays.leaves import plain_array
from allranks.errors import Refused
from allranks.guard.protocol import NO_VALUES, Answer, ValueDigests, VoteRequest
from allranks.guard.voter import Voter
from allranks.rank.probes.callsite.sites import NAMED_CALLS, Sites
from allranks.rank.probes.execution import REFUSAL_TEXT
from allranks.rank.probes.jax import programs
from allranks.rank.probes.jax.completions import Completions
from allranks.rank.probes.jax.private import dispatching, jax_frames
from allranks.rank.probes.jax.private.executables import Executable
from allranks.rank.probes.jax.programs import Program
from allranks.rank.probes.jax.rendezvous import Rendezvous
from allranks.rank.probes.jax.values import assertions
from allranks.rank.probes.jax.values.checks import ValueChecks
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.trace.records import Flag, Kind, State, digest, extend
from allranks.verbose import tolerate

# Gloo gives a new group a fixed 30 s to meet, and nothing can break that wait off. So in a notebook a group's first
# launch is held even without the guard, for up to this long.
FIRST_CONTACT_SECONDS = 60
NAMED_OPERANDS = 3  # operands get swapped in programs that take one leaf at a time, not a whole model

Results = Sequence[object]


class Launches:
    """Both of JAX's dispatch paths call `before` and `after` around each launch of a program that communicates.

    `before` gives the launch its place in its group's sequence, records it, and holds it until the guard answers.
    `after` hands it to `Completions`.
    """

    def __init__(self, recorder: Recorder, sites: Sites, rendezvous: Rendezvous) -> None:
        self.recorder, self._sites, self._rendezvous = recorder, sites, rendezvous
        self._current_stack = jax_frames.stack_reader()
        self.completions = Completions(recorder.ring, lambda: self.values.backlog.work_off())
        self.values: ValueChecks = ValueChecks(recorder, self.completions.wake)
        # For --nans: a hook on each launch from Python, and the executables that must take that path.
        self.on_python_launch: Callable[[Executable], None] = lambda executable: None
        self.needs_python: Callable[[int], bool] = lambda key: False
        self._latest: tuple[Program, Results] | None = None  # under --nans, until `program_of` is asked
        self.programs: dict[int, Program | None] = {}
        self._sequences: dict[int, tuple[int, int]] = {}  # by group: position and running hash, in this cell
        self._from_threads: dict[int, int] = {}  # by group: the launches of other threads in this cell
        self._occurrences: dict[int, int] = {}  # of launches from other threads, which may span cells
        self._connected: set[int] = set()  # groups that have met
        self._entered: dict[int, int] = {}  # by thread: the record of the launch in progress

    def install(self, patches: Patches) -> None:
        dispatching.hook_python_dispatch(patches, self._launch)
        self.values.install(patches)

    def connected_anew(self, size: int) -> None:
        """The backend is new, and only the group of all ranks has met on it."""
        self._connected = {self.recorder.group(range(size))}
        self._occurrences.clear()

    def begin_cell(self) -> None:
        self._sequences.clear()
        self._from_threads.clear()
        self.values.begin_cell()

    def returned(self, error: BaseException | None) -> None:
        self.abandon()
        self.values.backlog.work_off()
        if error and self.recorder.checks.values:
            with tolerate("explain JAX's equality check", Exception):
                assertions.explain(error, self.recorder)

    def end_cell(self) -> None:
        self.completions.drain()
        self.values.backlog.work_off(wait=True)

    def abandon(self) -> None:
        """Close the record of a launch that raised: C++ dispatch does not tell us."""
        serial = self._entered.pop(get_ident(), 0)
        if serial:
            self.recorder.ring.advance(serial, State.FAILED)

    def stays_in_python(self, key: int) -> bool:
        """Whether C++ dispatch must not keep this executable."""
        return self.needs_python(key) or key in self._rendezvous.substitutes

    def wants_names(self, program: Program) -> bool:
        if program.named_in_cell != self.recorder.cell:
            program.named_in_cell, program.names_left = self.recorder.cell, NAMED_CALLS
        return program.names_left > 0 and program.kind == Kind.COLLECTIVE

    def before(self, program: Program, operands: Sequence[object], inputs: Mapping[int, object]) -> None:
        """This and `after` run at every step with cold caches, where each further call costs about a microsecond."""
        recorder, thread = self.recorder, get_ident()
        if thread in self._entered:
            self.abandon()
        flags = Flag.LAUNCH
        if thread != recorder.thread or recorder.tracing:
            flags |= recorder.flags()
        if operands:
            program.names_left -= 1
        stack = self._current_stack() if flags == Flag.LAUNCH else None
        site, label = self._sites.here(operands, "", stack)
        group, seq, chain = program.group, 0, 0
        signature = digest(program.signature, label) if label else program.signature
        if recorder.looking and not flags & Flag.BACKGROUND and program.kind != Kind.LOCAL:
            self._ask_permission(program, signature)
            return
        if group and flags & Flag.BACKGROUND:
            self._from_another_thread(program, signature, site, flags)
            return
        if group:
            seq, chain = self._sequences.get(group, (0, 0))
            seq += 1
            self._sequences[group] = seq, extend(chain, signature)
        values = NO_VALUES
        if program.checks_values and flags == Flag.LAUNCH and not recorder.replaying:
            values = self.values.before(program, inputs, seq, site)
        voter = recorder.voter if group else None
        if voter and not (recorder.guarded or self._is_first_contact(program)):
            voter = None
        state = State.ENTERED
        if voter:
            state, flags = State.HELD, flags | Flag.RELEASABLE
        others = self._from_threads.get(group, 0)
        serial = recorder.ring.append(
            program.kind, state, flags, recorder.cell, program.operation, site, group, seq, signature, chain, thread,
            0, others,
        )  # fmt: skip
        if voter:
            self._hold(voter, serial, program, signature, values)
            self._connected.add(group)
        self._entered[thread] = serial

    def _from_another_thread(self, program: Program, signature: int, site: int, flags: int) -> None:
        """Record a launch that is never held. It still votes: its peers may make theirs from the cell's thread."""
        recorder, group, thread = self.recorder, program.group, get_ident()
        own_group = recorder.group(program.ranks, f"a thread's {signature:x}"[:16])
        seq = self._occurrences[own_group] = self._occurrences.get(own_group, 0) + 1
        others = self._from_threads[group] = self._from_threads.get(group, 0) + 1
        position = self._sequences.get(group, (0, 0))[0] + others
        self._entered[thread] = recorder.ring.append(
            program.kind, State.ENTERED, flags, recorder.cell, program.operation, site, own_group, seq, signature,
            thread=thread, tag=position,
        )  # fmt: skip
        if recorder.voter and (recorder.guarded or self._is_first_contact(program)):
            recorder.voter.announce_launch(len(program.ranks), recorder.cell, group, signature)
            self._connected.add(group)

    def _is_first_contact(self, program: Program) -> bool:
        return program.over_gloo and program.group not in self._connected

    def _hold(self, voter: Voter, serial: int, program: Program, signature: int, values: ValueDigests) -> None:
        """Returns once the launch may go ahead."""
        answer = Answer.REFUSED
        try:
            patience = None if self.recorder.guarded else FIRST_CONTACT_SECONDS
            vote = VoteRequest.LAUNCH, len(program.ranks), self.recorder.cell, program.group, serial, signature
            answer = voter.vote(*vote, patience, values, self.values.dispute)
        finally:
            settle(self.recorder, serial, answer)
        if answer == Answer.REFUSED:
            raise Refused("allranks stopped this launch before it began")

    def _ask_permission(self, program: Program, signature: int) -> None:
        recorder, members = self.recorder, program.ranks
        if program.kind == Kind.PROGRAM:  # its mpi4jax calls may need any rank, and fail in a cell that was stopped
            members = frozenset(range(recorder.identity.size if recorder.identity else 0))
            signature = program.operation
            if recorder.is_halted:
                raise Refused("mpi4jax cannot run once the ranks have been stopped")
        if not recorder.permit(members, signature):
            raise Refused(REFUSAL_TEXT)

    def after(self, program: Program, results: Results, watched: object) -> None:
        """The launch has been queued. `watched` is the result that `program.witnesses` chose, or None."""
        thread = get_ident()
        serial = self._entered.pop(thread, 0)
        if serial:
            self.completions.add(serial, watched, program.witnesses)
            if thread == self.recorder.thread:
                self.values.after(results)
                self._latest = (program, results) if self.recorder.checks.nans else None

    def program_of(self, results: Results) -> Program | None:
        """Under --nans: of the launch that has just given these results, unless it communicates nothing."""
        latest, self._latest = self._latest, None
        if latest is None:
            return None
        program, own = latest
        only_wrote_refs = not own
        return program if only_wrote_refs or not set(map(id, own)).isdisjoint(map(id, results)) else None

    def _launch(self, executable: Executable, call: Callable[..., Results], arguments: tuple[object, ...]) -> Results:
        self.on_python_launch(executable)
        program = self.programs[executable.key] if executable.key in self.programs else self._learn(executable)
        if program is None:
            self._rendezvous.prefer_the_real_one(executable, peers_have_it=False)
            return call(executable.owner, *arguments)
        inputs = executable.kept(arguments)
        if program.checks_values:
            self.values.choose_inputs(program, inputs)
        is_named = self.wants_names(program) and len(inputs) <= NAMED_OPERANDS
        self.before(program, inputs if is_named else (), dict(enumerate(inputs)))
        try:
            with self._set_aside():
                self._rendezvous.prefer_the_real_one(executable, peers_have_it=program.kind == Kind.COLLECTIVE)
                results = call(executable.owner, *arguments)
        except BaseException:
            self.abandon()
            raise
        self.after(program, results, _result_to_watch(executable, program, results))
        return results

    @contextlib.contextmanager
    def _set_aside(self) -> Iterator[None]:
        """A launch may hold another, such as PGLE's barrier, which must not take the outer one for one that raised."""
        thread = get_ident()
        serial = self._entered.pop(thread, 0)
        try:
            yield
        finally:
            self.abandon()
            if serial:
                self._entered[thread] = serial

    def _learn(self, executable: Executable) -> Program | None:
        try:
            program = programs.describe(executable, self.recorder)
        except Exception as error:  # the launch must go ahead, whatever we failed to read
            self.recorder.problem(f"A compiled program could not be read, so its launches are not traced: {error!r}.")
            program = None
        self.programs[executable.key] = program
        weakref.finalize(executable.owner, self.programs.pop, executable.key, None).atexit = False
        return program


def _result_to_watch(executable: Executable, program: Program, results: Results) -> object:
    arrays = [plain_array(result) for result in results]
    shapes = {position: array.shape for position, array in enumerate(arrays) if isinstance(array, jax.Array)}
    if shapes:
        return arrays[program.witnesses.choose(shapes)]
    tokens = dispatching.effect_tokens() if executable.has_ordered_effects else []
    return tokens[-1] if tokens else None


def settle(recorder: Recorder, serial: int, answer: int) -> None:
    """Write the guard's answer into a held record."""
    state = State.REFUSED if answer == Answer.REFUSED else State.ENTERED
    recorder.ring.advance(serial, state, Flag.RELEASED if answer == Answer.RELEASED else 0)
