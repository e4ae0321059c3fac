"""What an agent reads: limits from a made-up tree of control groups, and the memory of real processes."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from allranks.agent.memory import lines
from allranks.agent.memory.ledger import Ledger
from allranks.agent.memory.limits import read_limits
from allranks.agent.memory.process import ChildMemory, own_bytes
from allranks.trace.entries.memory import LimitOf

MIB = 1 << 20
UNLIMITED = 9223372036854771712


def group(folder, **files):
    folder.mkdir()
    for name, text in files.items():
        (folder / f"memory.{name}").write_text(f"{text}\n")
    return folder


def besides_the_machine(groups, **variables):
    machine, *others = read_limits(groups, variables)
    assert machine.of == LimitOf.MACHINE
    assert 0 < machine.used < machine.size
    return [(limit.of, limit.size, limit.used) for limit in others]


def test_nested_groups_of_version_2_each_count_what_cannot_be_dropped(tmp_path):
    job = group(tmp_path / "job", max=900, stat="anon 500\nfile 390\nshmem 20")
    step = group(job / "step", max="max", stat="anon 300")
    task = group(step / "task", max=400, stat="anon 100\nfile 290\nshmem 0")
    assert besides_the_machine([task, step, job, tmp_path]) == [("cgroup", 900, 520), ("cgroup", 400, 100)]
    assert len({limit.key for limit in read_limits([task, step, job], {})}) == 3


def test_version_1_tells_of_a_limit_above_the_groups_that_a_container_sees(tmp_path):
    stat = "rss 1\ntotal_rss 300\ntotal_cache 400\ntotal_shmem 10\nhierarchical_memory_limit 800"
    container = group(tmp_path / "memory", limit_in_bytes=UNLIMITED, stat=stat)
    inner = group(container / "inner", limit_in_bytes=UNLIMITED, stat=stat)
    assert besides_the_machine([inner, container, tmp_path]) == [("cgroup", 800, 310)]


@pytest.mark.parametrize(
    ("variables", "mebibytes"),
    [
        ({"SLURM_MEM_PER_NODE": "200", "SLURM_CPUS_ON_NODE": "4"}, [200]),
        ({"SLURM_MEM_PER_CPU": "50", "SLURM_CPUS_ON_NODE": "4"}, [200]),
        ({"SLURM_MEM_PER_GPU": "100", "SLURM_GPUS_ON_NODE": "2"}, [200]),
        ({"SLURM_MEM_PER_NODE": "0"}, []),
        ({"SLURM_MEM_PER_NODE": "plenty"}, []),
    ],
)
def test_slurms_limit_comes_from_its_variables(variables, mebibytes):
    assert besides_the_machine([], **variables) == [("job", size * MIB, None) for size in mebibytes]


def test_slurms_limit_yields_to_the_group_that_enforces_it(tmp_path):
    job = group(tmp_path / "job", max=200 * MIB, stat="anon 5")
    assert besides_the_machine([job], SLURM_MEM_PER_NODE="200") == [("cgroup", 200 * MIB, 5)]


FAMILY = """
import mmap, os
kept = b"x" * (60 << 20)
ring = mmap.mmap(-1, 60 << 20)
ring.write(kept)
if not os.fork() and not os.fork():
    own = b"y" * (30 << 20)
    data = mmap.mmap(-1, 60 << 20)
    data.write(kept)
    print(flush=True)
os.read(0, 1)
"""


def test_shared_memory_is_left_out_and_descendants_count_only_with_what_is_their_own():
    with subprocess.Popen([sys.executable, "-c", FAMILY], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        assert 60 * MIB < own_bytes(parent.pid) < 90 * MIB
        assert 30 * MIB < ChildMemory(parent.pid).private_bytes() < 50 * MIB
    assert own_bytes(parent.pid) is None


@pytest.mark.parametrize(
    "step",
    [
        [("load", 100), (None, -100), ("keep", 5)],
        [("load", 100), ("keep", 5), (None, -100)],
        [("keep", 5), ("load", 60), ("sort", 40), (None, -100)],
        [("load", 8), (None, -8), ("keep", 5)],
    ],
)
def test_a_large_temporary_array_does_not_take_the_blame_for_a_small_leak(step):
    ledger = Ledger()
    for time, (line, size) in enumerate(step * 10 + [("load", 100)]):
        if size > 0:
            ledger.rise(time, size, line)
        else:
            ledger.fall(-size)
    assert ledger.kept(before=6 * len(step)) == {"keep": 30}


@pytest.mark.parametrize(
    ("polls", "blamed"),
    [
        ([(7 * MIB, "keep", 0), (MIB, "sleep", 1), (0, "sleep", 1), (0, "sleep", 1)], "keep"),
        ([(8 * MIB, "sleep", 1), (4096, "sleep", 1), (0, "sleep", 1), (0, "sleep", 1)], None),
        ([(MIB, "call", 1), (MIB, "call", 2), (MIB, "call", 3)], None),
    ],
    ids=["seen at its end", "missed, and a page follows", "a fast loop"],
)
def test_a_line_is_blamed_only_if_it_was_seen_within_an_allocation(monkeypatch, polls, blamed):
    """Each poll of a step has the rise since the one before, the rank's line, and its calls in that step."""
    rank = SimpleNamespace(level=0, line=None, calls=0, time=0.0)
    monkeypatch.setattr(lines, "time", SimpleNamespace(monotonic=lambda: rank.time, time_ns=lambda: 0))
    monkeypatch.setattr(lines.LineSearch, "_read_level", lambda _: rank.level)
    search = lines.LineSearch(0, lambda: rank.line, lambda: rank.calls, patience=1)
    for step in range(10):
        rank.time += 0.03
        for rise, line, calls in polls:
            rank.level, rank.line, rank.calls = rank.level + rise, line, 3 * step + calls
            rank.time += 0.0003
            search._poll()
    assert search.gains().gains[0].frame == blamed
