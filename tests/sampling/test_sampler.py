"""What the sampler sees of real processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from allranks.agent import cgroups
from allranks.agent.sampling import kernel
from allranks.agent.sampling import sampler as sampling
from allranks.agent.sampling.python import PythonThread, RemotePython
from allranks.agent.sampling.samples import SleepsOn
from allranks.agent.stacks import UsersSources, describe_sample
from allranks.protocol import vitals
from allranks.trace import records
from allranks.trace.entries.base import innermost_of_user
from allranks.trace.entries.timing import Spent

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="needs /proc"), pytest.mark.timeout(60)]

SCENES = Path(__file__).with_name("scenes.py")


class Sampled:
    def __init__(self, process, fds):
        self.process, self._fds = process, fds
        self._start_sampler()

    def _start_sampler(self):
        self.sampler = sampling.Sampler(self.process.pid, self._fds, UsersSources(self._fds[records.TABLES]))
        self.sampler.begin_cell(self._vitals())

    def _vitals(self):
        return vitals.read_vitals(self._fds[vitals.FILE])

    def take(self):
        time.sleep(0.002)
        return self.sampler.sample(self._vitals(), 0.002)

    def stack(self):
        """All frames of the main thread, of which a sample keeps two at most."""
        now = self._vitals()
        python = RemotePython(self.process.pid, now.code_type, now.thread_state)
        return describe_sample(python.places(PythonThread(now.thread, now.native_thread, now.thread_state)))

    def until(self, condition):
        while not condition(sample := self.take()):
            assert self.process.poll() is None
        return sample

    def asleep_at(self, remark):
        """Wait until the process sleeps on the line with this remark, and return its next samples."""
        self.until(lambda sample: remark_of(sample) == remark and sample.wait not in (None, SleepsOn.GIL))
        self._start_sampler()  # one that has not seen how the process got there
        return [self.take() for _ in range(10)]


@pytest.fixture
def play():
    with contextlib.ExitStack() as stack:

        def start(scene):
            process = subprocess.Popen([sys.executable, SCENES, scene], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(process)
            stack.callback(process.kill)
            fds = {}
            for name, fd in json.loads(process.stdout.readline()).items():
                fds[name] = os.open(f"/proc/{process.pid}/fd/{fd}", os.O_RDONLY)
                stack.callback(os.close, fds[name])
            return Sampled(process, fds)

        yield start


def remarks(frames):
    return [frame.code.split("  # ")[1] for frame in frames if "  # " in frame.code]


def remark_of(thread):
    """The remark on the line at which a sample or a thread stands."""
    if frame := innermost_of_user(thread.frames):
        return "".join(remarks([frame]))
    return ""


def test_a_stack_through_c_and_a_generator(play):
    sampled = play("größe_数")
    for sample in sampled.asleep_at("sleeps"):
        assert (sample.spent, sample.wait, sample.awaited) == (Spent.WAITING, SleepsOn.OTHER, None)
        assert (sample.cell, sample.runtime, remark_of(sample)) == (1, "", "sleeps")
    frames = sampled.stack()
    assert [frame.function for frame in frames] == ["sleep", "rows", "<lambda>", "__init__", "größe_数"]
    assert remarks(frames) == ["sleeps", "generates", "passes through C", "passes through C", "builds"]


def test_a_deep_stack_is_read_whole_and_not_kept(play):
    sampled = play("recurse")
    assert len(sampled.asleep_at("sleeps")[0].frames) == 1
    assert len(sampled.stack()) == 602


def test_a_stack_that_changes_while_it_is_read(play):
    sampled = play("churn")
    sampled.until(lambda sample: sample.frames)
    stacks = [sampled.stack() for _ in range(100)]
    assert sum(map(bool, stacks)) > 50
    assert {frame.function for frames in stacks for frame in frames} <= {"churn", "descend", "<module>", "<lambda>"}


def test_computing_stopped_and_dead(play):
    sampled = play("compute")
    sampled.until(lambda sample: sample.spent is Spent.COMPUTING and remark_of(sample) == "computes")
    sampled.process.send_signal(signal.SIGSTOP)
    os.waitpid(sampled.process.pid, os.WUNTRACED)
    sample = sampled.take()
    assert (sample.spent, sample.is_stopped) == (Spent.DESCHEDULED, True)
    sampled.process.kill()
    sampled.process.wait()
    assert [sampled.take(), sampled.take()] == [None, None]


def test_descheduled_and_throttled(play, tmp_path, monkeypatch):
    """Two processes share one CPU for real. Only the control group is made up."""

    def set_throttled(seconds):
        (tmp_path / "cpu.stat").write_text(f"usage_usec 5\nnr_periods 7\nthrottled_usec {seconds * 10**6}\n")

    set_throttled(0)
    monkeypatch.setattr(cgroups, "folders", lambda controller: [tmp_path])
    sampled, rival = play("compute"), play("compute")
    for each in (sampled, rival):
        os.sched_setaffinity(each.process.pid, [min(os.sched_getaffinity(0))])
    sampled.until(lambda sample: sample.spent is Spent.DESCHEDULED and remark_of(sample) == "computes")
    assert Spent.THROTTLED not in [sampled.take().spent for _ in range(20)]
    set_throttled(1000)
    sampled.until(lambda sample: sample.spent is Spent.THROTTLED)


def test_a_collection_of_its_own(play):
    play("collect").until(lambda sample: sample.spent is Spent.COLLECTING and remark_of(sample) == "collects")


def test_a_collection_in_the_thread_that_has_the_gil(play):
    sample = play("wait_for_collection").until(
        lambda sample: sample.spent is Spent.COLLECTING and sample.awaited and remark_of(sample) == "naps"
    )
    assert sample.wait is SleepsOn.GIL
    assert {frame.function for frame in sample.awaited.frames} <= {"collect", "<listcomp>"}


@pytest.mark.parametrize("scene", ["sleep_beside_collection", "sleep_while_child_collects"])
def test_a_collection_that_holds_nothing_up(play, scene):
    assert {sample.spent for sample in play(scene).asleep_at("sleeps")} == {Spent.WAITING}


def test_a_wait_for_the_gil(play):
    sample = play("wait_for_gil").until(lambda sample: sample.awaited and remark_of(sample.awaited) == "computes")
    assert sample.wait is SleepsOn.GIL


def test_a_wait_for_a_queue_among_idle_threads(play):
    sampled = play("wait_for_queue")
    sample = sampled.until(lambda sample: sample.awaited and remark_of(sample.awaited) == "loads")
    assert (sample.spent, sample.wait, remark_of(sample)) == (Spent.WAITING, SleepsOn.LOCK, "gets")
    assert sample.awaited.name == "loader"
    assert not sample.frames[0].user


def test_a_wait_for_a_future(play):
    sample = play("wait_for_future").until(lambda sample: sample.awaited and remark_of(sample.awaited) == "sleeps")
    assert sample.awaited.name == "reader_0"


def test_a_wait_for_a_lock_whose_holder_has_a_secret_name(play):
    sample = play("wait_for_lock").until(lambda sample: sample.awaited and remark_of(sample) == "acquires")
    assert sample.awaited.name.startswith("<23 characters")


@pytest.mark.parametrize(
    ("scene", "remark", "wait"),
    [
        ("wait_for_one_of_two", "joins", SleepsOn.LOCK),
        ("wait_for_process", "waits for another process", SleepsOn.OTHER),
        ("wait_in_c", "locks in C", SleepsOn.NATIVE),
    ],
)
def test_no_thread_is_named_without_evidence(play, scene, remark, wait):
    assert {(sample.wait, sample.awaited) for sample in play(scene).asleep_at(remark)} == {(wait, None)}


def test_a_call_of_mpi_that_has_no_frames(play):
    assert play("wait_in_mpi").asleep_at("sleeps")[0].runtime == "mpi"


def test_a_loop_in_another_thread_is_followed(play):
    assert play("loop_in_thread").asleep_at("loops")[0].frames[0].function == "loop"


def test_the_place_on_demand_is_that_of_the_thread_that_runs(play):
    sampled = play("sleep_beside_collection")
    sampled.asleep_at("sleeps")
    sampled.until(lambda _: (place := sampled.sampler.place_now()) and place.function == "collect")
    sampled = play("sleep")
    sampled.asleep_at("sleeps")
    assert sampled.sampler.place_now() is None
    sampled = play("wait_in_c")
    sampled.asleep_at("locks in C")
    assert sampled.sampler.place_now().function == "wait_in_c"


@pytest.fixture
def unreadable(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(sampling, "RemotePython", refuse)


@pytest.mark.parametrize(
    ("scene", "spent"),
    [("sleep", Spent.WAITING), ("collect", Spent.COLLECTING), ("compile_something", Spent.COMPILING)],
)
def test_states_without_stacks(play, unreadable, scene, spent):
    assert play(scene).until(lambda sample: sample.spent is spent).frames == ()


def test_a_system_without_proc(play, unreadable, monkeypatch):
    real = kernel.KernelFile
    monkeypatch.setattr(kernel, "_SHOWS_THREADS", False)
    monkeypatch.setattr(kernel, "KernelFile", lambda path: real(f"{path}.missing"))
    sample = play("sleep").take()
    assert sample.spent is Spent.UNKNOWN
    play("collect").until(lambda sample: sample.spent is Spent.COLLECTING)
