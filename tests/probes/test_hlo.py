import contextlib
import os
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from allranks.rank.probes.hlo.collectives import collectives_in, has_collectives, locations

ALL = ((0, 1, 2, 3, 4, 5, 6, 7),)
NEIGHBOURS = ((0, 1), (2, 3), (4, 5), (6, 7))
ALTERNATE = ((0, 2, 4, 6), (1, 3, 5, 7))
TWO_APART = ((0, 2), (1, 3), (4, 6), (5, 7))

PROGRAM = """\
import jax, numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
def inner(x):
    x = lax.psum(x, "a")
    x = lax.fori_loop(0, 5, lambda i, c: lax.pmax(c + 1, "b"), x)
    x = lax.cond(x[0, 0] > 0, lambda c: lax.pmin(c, ("a", "b")), lambda c: c, x)
    return lax.psum_scatter(lax.all_gather(x, "a", tiled=True) + 1, "b", tiled=True)
def outer(x):
    return jax.shard_map(inner, mesh=mesh, in_specs=P("a", "b"), out_specs=P("a", "b"), check_vma=False)(x).prod(1)
mesh = Mesh(np.array(jax.devices()).reshape(4, 2), ("a", "b"))
x = jax.device_put(np.ones((16, 8), "f4"), NamedSharding(mesh, P("a", "b")))
print(jax.jit(outer).lower(x).compile().runtime_executable().hlo_modules()[0].to_string())
"""

NESTED = """\
HloModule m, num_partitions=8

FileNames
1 "caf\\303\\251.py"

FunctionNames
1 "<module>"
2 "step"

FileLocations
1 {file_name_id=1 function_name_id=1 line=20 end_line=20 column=0 end_column=9}
2 {file_name_id=1 function_name_id=2 line=7 end_line=7 column=4 end_column=9}
3 {file_name_id=1 function_name_id=2 line=7 end_line=7 column=12 end_column=19}

StackFrames
1 {file_location_id=1 parent_frame_id=1}
2 {file_location_id=2 parent_frame_id=2}

%odd (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  %sum = f32[] add(%a, %b)
  ROOT %twice = f32[] add(%sum, %b)
}

%wrapped (p: f32[8]) -> f32[4] {
  ROOT %rs = f32[4]{0} reduce-scatter(%p), channel_id=1, replica_groups={}, to_apply=%odd, metadata={stack_frame_id=2}
}

%yes (p: f32[8]) -> f32[4] {
  %start = ((f32[8]), f32[4]) async-start(%p), calls=%wrapped
  ROOT %done = f32[4] async-done(%start), calls=%wrapped
}

%fused (p: f32[8]) -> f32[8] {
  ROOT %cb = f32[8]{0} collective-broadcast(%p), channel_id=2, replica_groups=[4,2]<=[8]
}

%test (p: f32[8]) -> pred[] {
  ROOT %f = f32[8] fusion(%p), kind=kCustom, calls=%fused, metadata={op_name="x, calls=%yes"}
}

%body (p: f32[8]) -> f32[8] {
  ROOT %if = f32[4] conditional(%c, %p, %p), true_computation=%yes, false_computation=%odd
}

ENTRY %main (p: f32[8]) -> f32[8] {
  %w = f32[8] while(%p), condition=%test, body=%body, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %again = f32[4] call(%w), to_apply=%yes
}
"""


def module(*lines, header="num_partitions=8"):
    return f"HloModule m, {header}\n\nENTRY %main () -> f32[] {{\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def test_a_program_compiled_by_the_installed_jax_is_read_in_order(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    env = dict(os.environ, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8")
    text = subprocess.check_output([sys.executable, tmp_path / "program.py"], env=env, text=True)
    found = collectives_in(text, 8)
    assert has_collectives(text)
    assert [(i.kind, i.shape, i.reduction, i.groups, i.context) for i in found] == [
        ("all-reduce", "f32[4,4]", "sum", ALTERNATE, ""),
        ("all-reduce", "f32[4,4]", "max", NEIGHBOURS, "in a loop of 5 steps"),
        ("all-reduce", "f32[4,4]", "min", ALL, "in branch 1"),
        ("all-gather", "f32[16,4]", "", ALTERNATE, ""),
        ("reduce-scatter", "f32[8,4]", "sum", NEIGHBOURS, ""),
        ("all-reduce", "f32[8]", "product", NEIGHBOURS, ""),
    ]
    assert found[1].frames[0][:2] == (str(tmp_path / "program.py"), 6)


@pytest.mark.parametrize(
    ("spelling", "groups"),
    [
        ("{}", ALL),
        ("{{0,2,4,6},{1,3,5,7}}", ALTERNATE),
        ("[4,2]<=[8]", NEIGHBOURS),
        ("[2,4]<=[4,2]T(1,0)", ALTERNATE),
        ("[4,2]<=[2,2,2]T(0,2,1)", TWO_APART),
        ("mesh['a'=4,'b'=2] {'a'}", ALTERNATE),
        ("mesh['a'=4,'unit'=1,'b'=2] {'unit','b'}", NEIGHBOURS),
        ("mesh['a'=4,'b'=2] {'b','a'}", ((0, 2, 4, 6, 1, 3, 5, 7),)),
        ("mesh['a'=4,'b'=2] {'a':(2)2}", TWO_APART),
        ("mesh['a'=4,'b'=2] {'a':(1)2,'b'}", ((0, 1, 4, 5), (2, 3, 6, 7))),
        ("mesh['axis_0'=2,'axis_1'=4], device_ids=([2,2,2]T(0,2,1)) {'axis_1':(2)2}", TWO_APART),
        ("mesh['a'=2,'b'=4], device_ids=(7,6,5,4,3,2,1,0) {'b'}", ((7, 6, 5, 4), (3, 2, 1, 0))),
        ("torus<2x4>", ALL),
        ("{{0,8}}", ALL),
        ("[1,99999999999]<=[99999999999]", ALL),
        ("mesh['a'=8] {'a':(1)3}", ALL),
    ],
)
def test_every_spelling_of_groups_gives_positions_and_an_unreadable_one_all_devices(spelling, groups):
    line = f"%r = f32[] all-reduce(%x), channel_id=1, replica_groups={spelling}, use_global_device_ids=true"
    assert collectives_in(module(line), 8)[0].groups == groups


@pytest.mark.parametrize(
    ("call", "groups"),
    [
        ("all-reduce(%x), replica_groups={}", ALTERNATE),
        ("all-reduce(%x), channel_id=1, replica_groups={{0,1},{2,3}}", ((0, 1, 2, 3), (4, 5, 6, 7))),
        ("all-to-all(%x), channel_id=1, replica_groups={{0,1}}", NEIGHBOURS),
        ("collective-permute(%x), source_target_pairs={{0,3}}", ((0, 6), (1, 7))),
    ],
)
def test_groups_count_replicas_or_partitions_as_the_channel_says(call, groups):
    text = module(f"%r = f32[] {call}", header="replica_count=4, num_partitions=2")
    assert collectives_in(text, 8)[0].groups == groups


def test_asynchronous_collectives_count_once_and_have_the_plain_shape():
    text = module(
        "%a = (f32[]{:T(128)}, /*index=1*/s32[3]{0}) all-reduce-start(%x, %y), channel_id=1, replica_groups={}",
        "%b = (f32[], s32[3]) all-reduce-done(%a)",
        "%c = (f32[2,4]{1,0}, f32[6,4]{1,0:T(8,128)(2,1)}) all-gather-start(%x), channel_id=2, replica_groups={}",
        "%d = ((f32[8], s8[8]), (f32[1], s8[1])) reduce-scatter-start(%x, %y), channel_id=3, replica_groups={}",
        "%e = (f32[2], f32[2], u32[], u32[]) collective-permute-start(%x), channel_id=4, source_target_pairs={{0,1}}",
        "%f = (f32[2], u32[], token[]) send(%x, %t), frontend_attributes={_xla_send_recv_source_target_pairs={{0,1}}}",
        "%g = (f32[2], u32[], token[]) send(%x, %t), channel_id=6, is_host_transfer=true",
        "%h = ((f32[8]{0}), f32[8]{0}) all-reduce-start(%x), channel_id=7, replica_groups={}",
        "%i = ((f32[], s32[3]), (f32[], s32[3])) all-reduce-start(%x, %y), channel_id=8, replica_groups={}",
        "%j = ((f32[4]), f32[4]) collective-reduce-start(%x), channel_id=9, replica_groups={}",
    )
    assert [(i.name, i.kind, i.shape) for i in collectives_in(text, 8)] == [
        ("a", "all-reduce", "(f32[], s32[3])"),
        ("c", "all-gather", "f32[6,4]"),
        ("d", "reduce-scatter", "(f32[1], s8[1])"),
        ("e", "collective-permute", "f32[2]"),
        ("f", "send", "f32[2]"),
        ("h", "all-reduce", "f32[8]"),
        ("i", "all-reduce", "(f32[], s32[3])"),
        ("j", "collective-reduce", "f32[4]"),
    ]


def test_a_reduction_to_one_device_is_a_collective():
    text = module("%r = f32[] collective-reduce(%x), replica_groups=[4,2]<=[8], use_global_device_ids=true")
    assert has_collectives(text)
    assert [(i.kind, i.groups) for i in collectives_in(text, 8)] == [("collective-reduce", NEIGHBOURS)]


def test_loops_branches_calls_fusions_and_async_wrappers_are_followed():
    assert [(i.name, i.reduction, i.context) for i in collectives_in(NESTED, 8)] == [
        ("cb", "", "in the condition of a loop of 3 steps"),
        ("rs", "custom", "in branch 1, in a loop of 3 steps"),
        ("rs", "custom", ""),
    ]


def test_frames_come_from_the_tables_whether_or_not_parents_are_printed_one_too_high():
    exact = re.sub(r"parent_frame_id=(\d)", lambda match: f"parent_frame_id={int(match[1]) - 1}", NESTED)
    for text in (NESTED, exact):
        assert collectives_in(text, 8)[1].frames == (("café.py", 7, "step"), ("café.py", 20, "<module>"))
    assert locations(NESTED) == ["café.py:20 <module>", "café.py:7 step"]


def test_frames_come_from_metadata_on_old_jax():
    text = module('%r = f32[] all-reduce(%x), metadata={op_name="psum" source_file="a b.py" source_line=26}')
    assert collectives_in(text, 8)[0].frames == (("a b.py", 26, ""),)
    assert locations(text) == ["a b.py:26"]


def test_a_local_program_has_no_collectives():
    text = module('%all-reduce = f32[] add(%x, %y), metadata={op_name="all-gather"}')
    assert not has_collectives(text)
    assert collectives_in(text, 8) == []


def test_calls_that_recur_or_multiply_are_refused():
    with pytest.raises(ValueError, match="deep"):
        collectives_in(module("%c = f32[] call(), to_apply=%main"), 8)
    doubling = "".join(f"%f{n} () -> () {{\n" + f"  %c = () call(), to_apply=%f{n + 1}\n" * 2 for n in range(60))
    text = module("%c = () call(), to_apply=%f0") + doubling
    assert collectives_in(text, 8) == []
    with pytest.raises(ValueError, match="unfolds"):
        collectives_in(text + "%f60 () -> () {\n  %r = f32[] all-reduce(%x)\n", 8)


SEED = NESTED + "  %r = f32[] all-reduce(%x), replica_groups=mesh['a'=2,'b'=4], device_ids=([4,2]T(1,0)) {'b':(2)2}"
SCRAPS = st.sampled_from(["", "0", "9" * 5000, "\n", "%main", "%body", "(", ")", "{", "}", "\\", '"', "²", "\ud800"])


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, len(SEED)), st.integers(0, 6), SCRAPS | st.text(max_size=3)), max_size=12))
def test_damaged_text_gives_a_result_or_a_value_error(edits):
    text = SEED
    for at, length, scrap in edits:
        text = text[:at] + scrap + text[at + length :]
    with contextlib.suppress(ValueError):
        locations(text)
        assert all(0 <= device < 8 for i in collectives_in(text, 8) for group in i.groups for device in group)
