"""Compile the corpus for GPUs and TPUs that are not there. Only `make test-compiled` runs this."""

import importlib.util
import os
import socket
from collections import Counter

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from allranks.rank.probes.jax.private import lowered
from allranks.rank.probes.patching import Patches
from tests.compiled import kernels, machines
from tests.compiled.corpus import BOTH, CASES, manual, paired
from tests.compiled.machines import of_compiled, of_text, report_of

WITH_CUBLAS, WITH_TRITON = ({"xla_gpu_enable_triton_gemm": is_on} for is_on in (False, True))


@pytest.fixture(scope="module", autouse=True)
def keep_lowered_programs():
    patches = Patches()
    lowered.install(patches)
    yield
    patches.undo()


def mesh_of(platform, slices=1):
    if platform == "gpu":
        return machines.gpus()
    if not importlib.util.find_spec("libtpu"):
        pytest.skip("libtpu is not installed. To add it: uv pip install --python .venv-compiled 'jax[tpu]'")
    if [name for _, name in socket.if_nameindex()] != ["lo"] or os.environ.get("TPU_SKIP_MDS_QUERY") != "1":
        pytest.fail("libtpu would look for a cloud's metadata server. Use `make test-compiled`, which prevents that.")
    return machines.tpus(slices)


def each_compiled(platform, *copies):
    """Ranks take turns among the copies."""
    return report_of(lambda rank: of_compiled(copies[rank % len(copies)], platform, rank))


@pytest.mark.parametrize(
    ("platform", "name"),
    [*(("gpu", name) for name in CASES), *(("tpu", name) for name, case in CASES.items() if case.is_manual)],
)
def test_every_collective_is_the_one_that_the_program_calls_for(platform, name):
    case = CASES[name]
    compiled = case.lower(mesh_of(platform)).compile()
    collectives = of_compiled(compiled, platform)[1].collectives
    for expected, found in paired(case, compiled.as_text(), collectives, platform):
        assert found.axes == expected.axes
        assert expected.code in found.frame.code

    report = each_compiled(platform, compiled)
    assert (report.cause, report.notes) == ("none", [])
    listed, due = Counter(), Counter()
    for row in report.comms.itertuples():
        listed[row.kind, row.axes, row.bytes, row.flagged] += row.calls
    for each in case.expected:
        due[each.kind, ", ".join(each.axes), each.bytes, each.kind == "all-gather" and each.bytes > 1e6] += each.calls
    assert listed == due


@pytest.mark.parametrize("axes", [BOTH, ("data",)])
def test_a_sum_across_two_slices_joins_all_ranks(axes):
    compiled = manual(lambda x: lax.psum(x, axes)).lower(mesh_of("tpu", slices=2)).compile()
    assert all(of_compiled(compiled, "tpu", rank)[0].ranks == {0, 1, 2, 3} for rank in range(4))


def test_a_sum_within_each_of_two_slices_keeps_them_apart():
    compiled = manual(lambda x: lax.psum(x, "model")).lower(mesh_of("tpu", slices=2)).compile()
    assert [of_compiled(compiled, "tpu", rank)[0].ranks for rank in (0, 3)] == [{0, 1}, {2, 3}]


@pytest.mark.parametrize("stage", ["gpu", "tpu", "lowered for tpu"])
def test_a_remote_copy_is_a_collective_of_the_mesh_and_its_peer_is_part_of_the_program(stage):
    def copy(by):
        if stage == "lowered for tpu":
            return of_text(kernels.lowered_tpu_copy(by), "tpu")
        case = kernels.gpu_copy(by) if stage == "gpu" else kernels.tpu_copy(by)
        return of_compiled(case.lower(mesh_of(stage)).compile(), stage)

    program, operation = copy(1)
    [found] = operation.collectives
    assert (found.kind, found.groups, found.axes, operation.unseen) == ("custom-call", "0-3", (), ())
    assert "f32[8,128]" in found.shape
    assert found.frame.function.endswith("rotate")
    assert program.ranks == {0, 1, 2, 3}
    assert copy(1)[0].signature == program.signature  # though the kernel holds the line of this call
    assert copy(2)[0].signature != program.signature
    assert copy(0) == (None, None)


@pytest.mark.parametrize("name", ["data_parallel", "tensor_parallel", "fsdp"])
def test_ranks_that_choose_other_kernels_get_a_note_and_no_finding(name):
    copies = [CASES[name].lower(machines.gpus()).compile(options) for options in (WITH_CUBLAS, WITH_TRITON)]
    assert ["__cublas" in each.as_text() for each in copies] == [True, False]
    assert len({of_compiled(each, "gpu", 0)[0].signature for each in copies}) == 1  # on which the guard votes
    report = report_of(lambda rank: of_compiled(copies[rank in (1, 2)], "gpu", rank))
    assert report.cause == "none"
    [note] = report.notes
    assert f"compiled {name} to different instructions" in note


@pytest.mark.parametrize("functions", [(jnp.sin, jnp.cos), (lambda x: x * 2, lambda x: x * 3)])
def test_another_instruction_or_constant_is_still_another_program(functions):
    cases = [manual(lambda x, function=function: lax.psum(function(x), BOTH)) for function in functions]
    assert each_compiled("gpu", *(case.lower(machines.gpus()).compile() for case in cases)).cause == "program"


@pytest.mark.parametrize(("second", "cause"), [(lax.pmax, "order"), (lax.psum, "program")])
def test_another_order_of_collectives_is_a_finding_even_if_they_look_alike(second, cause):
    def step(x):
        first = lax.psum(x, BOTH)
        return second(jnp.tanh(first), BOTH)

    compiled = manual(step).lower(machines.gpus()).compile()
    rows = compiled.as_text().split("\n")
    i, j = (index for index, row in enumerate(rows) if " all-reduce(" in row)
    rows[i], rows[j] = rows[j], rows[i]  # no option makes XLA do so
    swapped = {"text": lambda self: "\n".join(rows)}
    report = report_of(lambda rank: of_compiled(compiled, "gpu", rank, **(swapped if rank == 2 else {})))
    assert (report.cause, report.culprits) == (cause, [2])
    assert "order" in report.summary


def test_a_foreign_call_on_several_ranks_is_named_as_unseen():
    case = manual(lambda x: jax.ffi.ffi_call("exchange_halos", jax.ShapeDtypeStruct(x.shape, x.dtype))(x))
    text = case.lower(machines.gpus()).as_text("hlo")  # compiling it would take a handler
    [note] = report_of(lambda rank: of_text(text, "gpu", rank)).notes
    assert "custom calls to exchange_halos (in step)" in note
