"""What ranks record of accelerator programs: stored output of the compilers, and text written after their example."""

import re
from pathlib import Path

import pytest

from allranks.diagnosis.traffic.comms import caveats
from allranks.rank.probes.hlo import custom_calls
from allranks.rank.probes.hlo.collectives import collectives_in
from allranks.report import evidence_of
from allranks.trace.records import Kind
from tests.compiled.corpus import CASES, paired
from tests.compiled.machines import of_text, report_of

# No compiler wrote this. It has the attributes that libtpu gives to a transfer between slices.
TWO_SLICES = """\
HloModule jit_total, num_partitions=4

ENTRY %main (x: f32[128]) -> f32[256] {
  %x = f32[128]{0:T(128)} parameter(0)
  %within = f32[128]{0:T(128)} all-reduce(%x), channel_id=1, replica_groups={{0,1,2,3}}, use_global_device_ids=true
  %out = (f32[128]{0:T(128)}, u32[], token[]) send(%within, %t), channel_id=2, is_host_transfer=true, ATTRIBUTES
  %in = (f32[256]{0:T(256)}, u32[], token[]) recv(%t), channel_id=3, is_host_transfer=true, ATTRIBUTES
  %got = (f32[256]{0:T(256)}, token[]) recv-done(%in), channel_id=3, is_host_transfer=true, ATTRIBUTES
}
"""


def fixture(name):
    return Path(__file__).with_name("fixtures").joinpath(f"{name}.hlo").read_text()


@pytest.mark.parametrize("name", ["scanned_layers", "gathered_weights", "pipeline", "convolution"])
def test_programs_for_gpus_have_the_collectives_that_their_shardings_call_for(name):
    text = fixture(f"h100_{name}")
    _, operation = of_text(text, "gpu")
    assert operation.unseen == ()
    for _, found in paired(CASES[name], text, operation.collectives):
        assert (found.frame.file, found.frame.function.partition(".")[0]) == ("corpus.py", name)


def test_a_reduction_that_has_lost_its_line_gets_that_of_its_operand():
    text = fixture("h100_convolution")
    bare = re.sub(r"( all-reduce\(.*) stack_frame_id=\d+", r"\1", text)
    assert bare != text
    assert collectives_in(bare, 8)[0].frames == collectives_in(text, 8)[0].frames != ()


@pytest.mark.parametrize(
    ("name", "platform", "kernel"),
    [("h100_remote_copy", "gpu", "mosaic_gpu_v2"), ("tpu_lowered_remote_copy", "tpu", "tpu_custom_call")],
)
@pytest.mark.tolerates("read a kernel")  # an older JAX cannot read the stored code
def test_a_marked_kernel_is_a_collective_of_all_ranks_whose_size_is_not_guessed(name, platform, kernel):
    report = report_of(lambda rank: of_text(fixture(name), platform, rank))
    assert (report.cause, report.notes) == ("none", [])
    assert "1 collective," in report.summary
    [row] = report.comms.itertuples()
    assert (row.kind, row.calls) == ("custom-call", 1)
    assert report.comms["bytes"].isna().all()
    assert row.note == f"a kernel ({kernel}) whose transfers are unknown, counted once"


@pytest.mark.tolerates("read a kernel")  # its code is changed here
def test_a_kernel_is_known_by_its_mark_or_by_nvshmem():
    local = fixture("tpu_lowered_remote_copy").replace('"has_communication": true', '"other": true')
    assert of_text(local, "tpu") == (None, None)
    local = re.sub("uses_xla_collective_metadata|xla_replica_ids", "other", fixture("h100_remote_copy"))
    assert of_text(local, "gpu") == (None, None)
    assert of_text(local.replace(r"\00convergent", r"\00nvshmem_ptr"), "gpu")[0].ranks == {0, 1, 2, 3}


def test_a_foreign_call_is_named_in_the_verdict_and_below_the_table():
    with_collective = fixture("h100_convolution").replace("__cudnn$convForward", "te_ep_dispatch_ffi")
    alone = with_collective.replace(" all-reduce(", " negate(")
    for text, kind in ((with_collective, Kind.COLLECTIVE), (alone, Kind.PROGRAM)):
        assert of_text(text, "gpu")[0].kind == kind
        report = report_of(lambda rank, text=text: of_text(text, "gpu", rank))
        assert report.cause == "none"
        assert report.notes == list(caveats(evidence_of(report)[0]))
        assert "cannot see into the custom calls to te_ep_dispatch_ffi (in step)" in report.notes[0]


def test_only_calls_that_may_communicate_are_unknown():
    ordinary = [
        "__cublas$lt$matmul", "__cudnn$fmhaSoftmax", "__gpu$xla.gpu.triton", "__onednn$matmul", "lapack_sgetrf_ffi",
        "cusolver_potrf_ffi", "cu_threefry2x32_ffi", "hipsolver_syevd_ffi", "xla_ffi_python_gpu_callback", "Sharding",
        "SPMDFullToShardShape", "TopK", "AllocateBuffer", "tpu_custom_call", "mpi_allreduce_ffi", "te_norm_forward_ffi",
    ]  # fmt: skip
    text = "".join(f', custom_call_target="{name}"\n' for name in [*ordinary, "custom_nccl", "te_gemm_ffi"])
    text += ', custom_call_target="RingExchange", api_version=API_VERSION_TYPED_FFI\n'
    assert custom_calls.unknown_targets(text) == ("RingExchange", "custom_nccl", "te_gemm_ffi")


def test_the_scratch_space_of_a_convolution_is_a_matter_of_tuning():
    text = fixture("h100_convolution")
    tuned, other = text.replace("u8[0]{0})", "u8[4096]{0})"), text.replace("pad=1_1x1_1", "pad=0_2x1_1")
    report = report_of(lambda rank: of_text(tuned if rank == 1 else text, "gpu", rank))
    assert report.cause == "none"
    assert ["compiled step to different instructions" in note for note in report.notes] == [True]
    assert report_of(lambda rank: of_text(other if rank == 2 else text, "gpu", rank)).cause == "program"


@pytest.mark.parametrize(
    ("attributes", "kind", "reduction"),
    [
        ('_xla_megascale_reduce_operation="MAX",_xla_megascale_transfer_type="ALL_REDUCE"', "all-reduce", "max"),
        ('_xla_megascale_transfer_type="ALL_GATHER"', "all-gather", ""),
        ('_xla_megascale_transfer_type="ONE_TO_ONE"', "collective-permute", ""),
    ],
)
def test_a_transfer_between_slices_counts_once_and_joins_them(attributes, kind, reduction):
    program, operation = of_text(TWO_SLICES.replace("ATTRIBUTES", f"frontend_attributes={{{attributes}}}"), "tpu", 3)
    assert program.ranks == {0, 1, 2, 3}
    assert [(each.kind, each.shape, each.reduction, each.groups) for each in operation.collectives] == [
        ("all-reduce", "f32[128]", "", "0-1 | 2-3"),
        (kind, "f32[256]", reduction, "0-3"),
    ]


def test_groups_are_repeated_for_each_slice():
    assert [of_text(TWO_SLICES, "tpu", rank)[0].ranks for rank in (0, 3)] == [{0, 1}, {2, 3}]
    assert collectives_in(TWO_SLICES, 8, slices=[0, 1] * 4)[0].groups == ((0, 2, 4, 6), (1, 3, 5, 7))
