import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from allranks.errors import AllranksError
from allranks.rank.probes.hlo.markers import MarkerLabel, with_markers
from allranks.rank.probes.jax import deep
from allranks.rank.probes.recorder import Recorder

INSTALLED = tuple(map(int, importlib.metadata.version("jaxlib").split(".")[:3]))


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    if INSTALLED < deep.OLDEST_JAX:
        pytest.skip("this JAX cannot rewrite programs")
    env = dict(
        os.environ,
        JAX_PLATFORMS="cpu",
        JAX_COMPILATION_CACHE_DIR=str(tmp_path_factory.mktemp("cache")),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    )
    return json.loads(subprocess.check_output([sys.executable, Path(__file__).with_name("deep_programs.py")], env=env))


def on_device(run, device, *fields):
    return [tuple(mark.get(field, "") for field in fields) for mark in run["marks"] if mark["device"] == device]


@pytest.mark.parametrize("program", ["kinds", "loop", "dtypes", "constants", "inserted"])
def test_markers_leave_every_bit_of_the_results_as_it_was(seen, program):
    marked, plain = seen["marked"][program], seen["plain"][program]
    assert marked["results"] == plain["results"]
    assert {(mark["device"], mark["state"], mark["cell"]) for mark in marked["marks"]} == {
        (device, "done", 7) for device in range(4)
    }
    assert plain["marks"] == []


def test_each_device_marks_each_kind_of_collective_with_its_line(seen):
    for device in range(4):
        assert on_device(seen["marked"]["kinds"], device, "kind", "reduction", "seq", "code") == [
            ("all-reduce", "max", 1, ['x = lax.pmax(x, "i") + x']),
            ("collective-permute", "", 1, ['x = lax.ppermute(x, "i", RING)']),
            ("all-to-all", "", 1, ['x = lax.all_to_all(x, "i", 0, 1, tiled=True)']),
            ("all-gather", "", 1, ['x = lax.all_gather(x, "i", tiled=True)']),
            ("reduce-scatter", "sum", 1, ['return lax.psum_scatter(x + 1, "i", tiled=True)']),
        ]


def test_the_marked_program_still_names_the_lines_of_its_collectives(seen):
    assert seen["compiled lines"] == [1, 2, 3, 4, 5]


def test_iterations_count_from_one_in_each_launch(seen):
    assert on_device(seen["marked"]["loop"], 2, "seq") == [(1,), (2,), (3,)] * 2
    assert seen["recompiled"] == [1, 2, 3] * 2


def test_a_stuck_device_is_the_one_without_a_mark(seen):
    assert sorted((mark["seq"], mark["device"], mark["state"]) for mark in seen["stuck"]) == [
        *((1, device, "done") for device in range(4)),
        *((2, device, "entered") for device in range(3)),
    ]


def test_a_program_that_cannot_be_rewritten_runs_as_it_is_and_is_reported(seen):
    assert seen["marked"]["half a nan"] == seen["plain"]["half a nan"]
    assert seen["problems"] == ["--deep left half_a_nan without markers: one of its constants would change"]


def test_marked_programs_neither_enter_nor_come_from_the_persistent_cache(seen):
    assert seen["cached with markers"] == []
    assert any("kinds" in name for name in seen["cached without"])
    assert len(seen["again"]["marks"]) == 20


def test_switching_on_leaves_the_script_to_import_and_configure_jax(seen):
    assert seen["imported jax"] is False


@pytest.mark.parametrize(
    ("version", "env", "words"),
    [
        ("0.9.0", {}, "needs jax 0.10.2 or later, and this is 0.9.0"),
        ("0.12.1", {"JAX_PLATFORMS": "cuda,cpu"}, "uses cuda here. Set JAX_PLATFORMS=cpu"),
        ("0.12.1", {"JAX_PLATFORMS": "cpu", "PATH": "", "CC": ""}, "needs a C compiler"),
    ],
)
def test_where_it_cannot_work_it_says_what_to_do(monkeypatch, version, env, words):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(AllranksError, match=words):
        deep.Markers(Recorder()).switch(True)


def rewritten(*lines):
    text = "HloModule m\n\nENTRY %main () -> f32[] {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"
    return with_markers(text, lambda _: MarkerLabel(1, 2, None))


def test_all_operands_and_results_of_a_collective_pass_through_its_markers():
    text = rewritten(
        "%a = c64[2,3]{1,0} parameter(0)",
        "%b = s2[5]{0:E(2)} parameter(1)",
        "ROOT %r = (c64[2,3]{1,0}, s2[5]{0:E(2)}) all-reduce(%a, %b), channel_id=1",
    )
    assert text.count("sizes = array<i64: 48, 2>") == 2
    assert "all-reduce(%r.marked.enter.at0, %r.marked.enter.at1), channel_id=1\n" in text
    assert "ROOT %r = (c64[2,3]{1,0}, s2[5]{0:E(2)}) tuple(%r.marked.leave.at0, %r.marked.leave.at1)" in text


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (["%a = f32[99] constant({...})", "%r = f32[99] all-reduce(%a)"], "large constants"),
        (["%a = f32[<=4] parameter(0)", "%r = f32[<=4] all-reduce(%a)"], "over f32"),
        (["%a = f32[4] parameter(0)", "%r = f32[4] all-reduce-start(%a)"], "asynchronous"),
    ],
)
def test_text_that_might_compute_something_else_is_refused(lines, words):
    with pytest.raises(ValueError, match=words):
        rewritten(*lines)
