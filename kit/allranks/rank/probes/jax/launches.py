"""Record, and guard, every launch of a program that communicates."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from threading import get_ident

import jax

from allranks.arrays.leaves import plain_array
from allranks.errors import Refused
from allranks.guard.protocol import NO_VALUES, Answer, ValueDigests, VoteRequest
from allranks.rank.probes.callsite.sites import Sites
from allranks.rank.probes.callsite.streaks import NAMED_CALLS
from allranks.rank.probes.execution import REFUSAL_TEXT
from allranks.rank.probes.jax import programs
from allranks.rank.probes.jax.completions import Completions
from allranks.rank.probes.jax.observers import Follower, JaxObserver
from allranks.rank.probes.jax.private import dispatching, functions
from allranks.rank.probes.jax.private.executables import Executable
from allranks.rank.probes.jax.programs import Program
from allranks.rank.probes.jax.rendezvous import Rendezvous
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.trace.records import NOBODY, Flag, Kind, State, digest, extend

# Gloo gives a new group a fixed 30 s to meet, and nothing can break that wait off. So in a notebook a group's first
# launch is held even without the guard, for up to this long.
FIRST_CONTACT_SECONDS = 60
_NAMED_OPERANDS = 3  # operands get swapped in programs that take one leaf at a time, not a whole model
_LARGEST_NUMBER = 2**31 - 1  # that a record has room for

Results = Sequence[object]


class Launches:
    """Both of JAX's dispatch paths call `before` and `after` around each launch of a program that communicates.

    `before` gives the launch its place in its group's sequence, records it, and holds it until the guard answers.
    `after` hands it to `Completions`. Whatever else wants to see a launch is among the `observers`.
    """

    def __init__(
        self, recorder: Recorder, sites: Sites, rendezvous: Rendezvous, observers: Sequence[JaxObserver]
    ) -> None:
        self._recorder, self._sites, self._rendezvous = recorder, sites, rendezvous
        self._observers = observers
        self._ring = recorder.ring
        self._current_stack = dispatching.stack_reader()
        self.completions = Completions(recorder.ring)
        self.programs: dict[int, Program | None] = {}  # by `Executable.key`
        self._sequences: dict[int, tuple[int, int]] = {}  # by group: position and running hash, in this cell
        self._from_threads: dict[int, int] = {}  # by group: the launches of other threads in this cell
        self._numbers: dict[int, int] = {}  # by function: its launches in this cell
        self._occurrences: dict[int, int] = {}  # of launches from other threads, which may span cells
        self._connected: set[int] = set()  # groups that have met
        self._entered: dict[int, int] = {}  # by thread: the record of the launch in progress

    def install(self, patches: Patches) -> None:
        dispatching.hook_python_dispatch(patches, self._launch_from_python)
        functions.install(patches)

    def connected_anew(self, size: int) -> None:
        """Note that the backend is new, and that only the group of all ranks has met on it."""
        self._connected = {self._recorder.group(range(size))}
        self._occurrences.clear()

    def begin_cell(self) -> None:
        self._sequences.clear()
        self._from_threads.clear()
        self._numbers.clear()
        for program in list(self.programs.values()):
            if program and program.names_operands:
                program.names_left = NAMED_CALLS

    def abandon(self) -> None:
        """Close the record of a launch that raised: C++ dispatch does not tell us."""
        serial = self._entered.pop(get_ident(), 0)
        if serial:
            self._ring.advance(serial, State.FAILED)

    def stays_in_python(self, key: int) -> bool:
        """Whether C++ dispatch must not keep this executable."""
        if key in self._rendezvous.substitutes:
            return True
        return any(observer.needs_python(key) for observer in self._observers)

    def follower(self, key: int) -> Follower | None:
        for observer in self._observers:
            if follower := observer.follower(key):
                return follower
        return None

    # `before` and `after` run at every step with cold caches, where each further call counts.
    # So they are long, and pass their arguments by position.

    def before(self, program: Program, inputs: Mapping[int, object]) -> None:
        """Record a launch, and return once it may go ahead. Raises `Refused` if it may not.

        `inputs` has at least those that the observers have asked for, and all of a program that `names_operands`.
        """
        recorder, thread, group, signature = self._recorder, get_ident(), program.group, program.signature
        if thread in self._entered:
            self.abandon()
        unusual = 0  # the flags of a launch from another thread, or during tracing
        if thread != recorder.thread or recorder.tracing:
            unusual = recorder.flags()

        operands: tuple[object, ...] = ()
        stack = self._current_stack()
        if program.names_left:
            program.names_left -= 1
            operands = tuple(inputs.values())
            if unusual:
                stack = None
        site, barrier_name = self._sites.here(operands, stack)
        if barrier_name:
            signature = digest(signature, barrier_name)

        if unusual & Flag.BACKGROUND:
            if group:
                self._from_another_thread(program, signature, site, unusual | Flag.LAUNCH)
                return
        elif recorder.looking and program.kind != Kind.LOCAL:
            self._ask_permission(program, signature)
            return

        position, chain, tag, is_held = 0, 0, 0, False
        if group:
            position, chain = self._sequences.get(group, (0, 0))
            position += 1
            self._sequences[group] = position, extend(chain, signature)
            if self._from_threads:
                tag = self._from_threads.get(group, 0)
            if recorder.voter:
                is_held = recorder.guarded or self._is_first_contact(program)
        values, number = NO_VALUES, NOBODY
        if not unusual:
            number = program.number = self._numbers[program.function] = self._numbers.get(program.function, 0) + 1
            if number > _LARGEST_NUMBER:
                number = NOBODY
            for observer in self._observers:
                if digests := observer.before(program, inputs, position, site):
                    values = digests

        state, flags = State.ENTERED, unusual | Flag.LAUNCH
        if is_held:
            state, flags = State.HELD, flags | Flag.RELEASABLE
        serial = self._ring.append(
            program.kind, state, flags, recorder.cell, program.operation, site,
            group, position, signature, chain, thread, 0, tag, number,
        )  # fmt: skip
        if is_held:
            self._hold(serial, program, position + tag, signature, values)
        self._entered[thread] = serial

    def after(self, program: Program, results: Results, watched: object) -> None:
        """Follow a launch that has been queued. `watched` is the result that `program.witnesses` chose, or None."""
        serial = self._entered.pop(get_ident(), 0)
        if serial:
            self.completions.add(serial, watched, program.witnesses)
            for observer in self._observers:
                observer.after(program, results)

    def _from_another_thread(self, program: Program, signature: int, site: int, flags: int) -> None:
        """Record a launch that is never held. It still votes: its peers may make theirs from the cell's thread."""
        recorder, group, thread = self._recorder, program.group, get_ident()
        own_group = recorder.group(program.ranks, f"a thread's {signature:x}"[:16])
        seq = self._occurrences[own_group] = self._occurrences.get(own_group, 0) + 1
        others = self._from_threads[group] = self._from_threads.get(group, 0) + 1
        position = self._sequences.get(group, (0, 0))[0] + others
        self._entered[thread] = self._ring.append(
            program.kind, State.ENTERED, flags, recorder.cell, program.operation, site,
            group=own_group, seq=seq, signature=signature, thread=thread, tag=position,
        )  # fmt: skip
        if recorder.voter is None:
            return
        if recorder.guarded or self._is_first_contact(program):
            recorder.voter.announce_launch(len(program.ranks), recorder.cell, group, signature)
            self._connected.add(group)

    def _is_first_contact(self, program: Program) -> bool:
        return program.over_gloo and program.group not in self._connected

    def _hold(self, serial: int, program: Program, position: int, signature: int, values: ValueDigests) -> None:
        """Vote on a launch, and wait for the guard's answer. `position` counts the launches of all threads."""
        recorder, answer, patience = self._recorder, Answer.REFUSED, None
        voter, cell, group = recorder.voter, recorder.cell, program.group
        assert voter
        if not recorder.guarded:
            patience = FIRST_CONTACT_SECONDS
        try:
            if voter.board and voter.board.agree(program.ranks, (cell, group, position, signature), values):
                answer = Answer.GO
            else:
                answer = voter.vote(
                    VoteRequest.LAUNCH, len(program.ranks), cell, group, serial, signature,
                    patience, values, self._note_dispute,
                )  # fmt: skip
        finally:
            if answer == Answer.REFUSED:
                self._ring.advance(serial, State.REFUSED)
            elif answer == Answer.RELEASED:
                self._ring.advance(serial, State.ENTERED, Flag.RELEASED)
            else:
                self._ring.advance(serial, State.ENTERED)
        if answer == Answer.REFUSED:
            raise Refused("allranks stopped this launch before it began")
        self._connected.add(program.group)

    def _note_dispute(self) -> None:
        for observer in self._observers:
            observer.disputed()

    def _ask_permission(self, program: Program, signature: int) -> None:
        """Refuse a launch that the user makes while inspecting this rank, unless its peers make it too."""
        recorder, members = self._recorder, program.ranks
        if program.kind == Kind.PROGRAM:  # its mpi4jax calls may need any rank, and fail in a cell that was stopped
            if recorder.is_halted:
                raise Refused("mpi4jax cannot run once the ranks have been stopped")
            signature = program.operation
            if recorder.identity:
                members = frozenset(range(recorder.identity.size))
        if not recorder.permit(members, signature):
            raise Refused(REFUSAL_TEXT)

    def _launch_from_python(
        self, executable: Executable, call: Callable[..., Results], arguments: tuple[object, ...]
    ) -> Results:
        program = self._program_of(executable)
        for observer in self._observers:
            observer.python_launch(executable, program, arguments)
        launch = functools.partial(call, executable.owner, *arguments)
        if follower := self.follower(executable.key):
            launch = functools.partial(follower.around, executable.kept(arguments), launch)
        if program is None:
            self._rendezvous.prefer_the_real_one(executable, peers_have_it=False)
            return launch()
        self.before(program, dict(enumerate(executable.kept(arguments))))
        try:
            with self._set_aside():
                self._rendezvous.prefer_the_real_one(executable, peers_have_it=program.kind == Kind.COLLECTIVE)
                results = launch()
        except BaseException:
            self.abandon()
            raise
        self.after(program, results, _result_to_watch(executable, program, results))
        return results

    @contextlib.contextmanager
    def _set_aside(self) -> Iterator[None]:
        """Hide the launch in progress from one that it holds, such as PGLE's barrier.

        That one would take it for a launch that raised.
        """
        thread = get_ident()
        serial = self._entered.pop(thread, 0)
        try:
            yield
        finally:
            self.abandon()
            if serial:
                self._entered[thread] = serial

    def _program_of(self, executable: Executable) -> Program | None:
        if executable.key in self.programs:
            return self.programs[executable.key]
        try:
            program = programs.describe(executable, self._recorder)
            if program:
                function = functions.function_of(executable)
                program.function = digest(executable.name, function.source)
                program.result_paths = function.result_paths
                if program.kind == Kind.COLLECTIVE and executable.input_count <= _NAMED_OPERANDS:
                    program.names_operands, program.names_left = True, NAMED_CALLS
        except Exception as error:  # the launch must go ahead, whatever we failed to read
            self._recorder.problem(f"A compiled program could not be read, so its launches are not traced: {error!r}.")
            program = None
        self.programs[executable.key] = program
        weakref.finalize(executable.owner, self.programs.pop, executable.key, None).atexit = False
        return program


def _result_to_watch(executable: Executable, program: Program, results: Results) -> object:
    """An array that is ready once the launch has finished, or None."""
    witnesses = program.witnesses
    if witnesses.position is None:
        arrays = {position: plain_array(result) for position, result in enumerate(results)}
        shapes = {position: array.shape for position, array in arrays.items() if isinstance(array, jax.Array)}
        if shapes:
            witnesses.choose(shapes)
    if witnesses.position is not None:
        return plain_array(results[witnesses.position])
    if executable.has_ordered_effects and (tokens := dispatching.effect_tokens()):
        return tokens[-1]
    return None
