"""Each real failure gets its verdict, and its correction then runs on the same ranks."""

import importlib.util

import numpy as np
import pytest

import allranks
from tests.invariance import check_that_only_the_structure_counts
from tests.ranks import CASES

AGREE, ON_ALL = "let all ranks agree on it first", "compute on all, then print or save on one"
# For each faulty case: words of the verdict's advice, and the change that a user who follows them would make.
CORRECTIONS = {
    "allgatherv_without_counts": (
        "pass them as [buffer, counts]",
        ("[everyone, MPI.DOUBLE]", "[everyone, comm.allgather(mine.size)]"),
    ),
    "barrier_name_differs": (
        "values that are equal on all ranks",
        ("len(on_local_disk)", "int(multihost_utils.broadcast_one_to_all(len(on_local_disk)))"),
    ),
    "checkpoint_folder_named_by_local_clock": (
        "build it on rank 0 and broadcast it",
        ("{now}", "{int(multihost_utils.broadcast_one_to_all(now))}"),
    ),
    "collectives_from_a_thread_pool": ("Issue all collectives from one thread", ("pool.map(", "map(")),
    "debug_nans_hidden_by_a_mean": ("Fix this error first", ("/ mask.sum(-1)", "/ jnp.maximum(mask.sum(-1), 1)")),
    "debug_nans_with_nan_on_one_host": ("the inputs of that rank", ("-1.0", "1.0")),
    "device_put_of_uninitialised_padding": ("fill all of its elements", ("= 77", "= 0")),
    "early_stop_on_local_loss": (AGREE, ("local_loss < 0.01", "comm.allreduce(float(local_loss)) / 3 < 0.68")),
    "empty_rank_skips_collective_write": ("Every rank must make the same calls", ("if particles.size:", "if True:")),
    "equal_size_leaves_swapped": ("Do not let a branch choose it", ("if rank == 2:", "if False:")),
    "evaluation_decided_by_local_clock": (
        "agree on the condition first",
        ("elapsed > every", "jax.experimental.multihost_utils.broadcast_one_to_all(elapsed) > every"),
        ("import numpy as np", "import numpy as np, jax.experimental.multihost_utils"),
    ),
    "first_collective_on_one_rank": (
        ON_ALL,
        ("count_devices(jnp.ones(1))", "count"),
        ("if rank == 0:", "count = count_devices(jnp.ones(1))\nif rank == 0:"),
    ),
    "gradient_leaves_reordered": ("one sorted order", ("in names}", "in sorted(names)}")),
    "halo_loop_stops_on_local_residual": (
        "decide when to stop on a value that all ranks share",
        ("residual < 0.15", "mpi4jax.allreduce(residual, op=MPI.MAX, comm=comm) < 0.15"),
    ),
    "halo_receives_from_wrong_side": ("on opposite sides", ("source=right", "source=(rank - 1) % size")),
    "host_value_baked_into_program": ("make that equal on all ranks", ('{"rate": 0.5} if rank == 0 else {}', "{}")),
    "irecv_overruns_default_buffer": ("comm.irecv(bytearray(1 << 24)", ("irecv(", "irecv(bytearray(1 << 24), ")),
    "isend_buffer_reused_without_wait": ("call its Wait", ("tag=3)\nelse", "tag=3).Wait()\nelse")),
    "learning_rate_differs": ("same seed and host values", ("0.5 if rank == 2 else 0.25", "0.25")),
    "loader_raises_on_one_rank": ("Fix this error first", ("5 n/a", "5 6")),
    "local_batch_passed_as_global": (
        "make it a sharded array",
        ("np.full((4, 4), rank + 1, np.float32)", "batch"),
        ("for _ in", "batch = jax.make_array_from_process_local_data(rows, np.full((2, 4), rank + 1.0))\nfor _ in"),
        ("4.0 * (rank + 1)", "6.0"),
    ),
    "mesh_order_differs": ("in one order, on all ranks", ("-1 if jax.process_index() == 1 else 1", "1")),
    "nan_in_gradient_of_a_norm": ("add a small constant", ("axis=1))", "axis=1) + 1e-12)")),
    "netket_observable_on_rank0_only": (
        ON_ALL,
        ("state.expect(energy))", "final)"),
        ("if jax.process_index() == 0:", "final = state.expect(energy)\nif jax.process_index() == 0:"),
    ),
    "one_rank_resumes_from_older_step": (
        "broadcast_one_to_all",
        ("max(saved_steps)", "int(multihost_utils.broadcast_one_to_all(max(saved_steps)))"),
        ("import numpy as np", "import numpy as np; from jax.experimental import multihost_utils"),
    ),
    "operands_in_set_order": ("one sorted order", ("in names:", "in sorted(names):")),
    "overlapping_submeshes_cycle": ("in one agreed order", ("in pairs:", "in sorted(map(sorted, pairs)):")),
    "padded_to_local_max_length": ("Pad to a length that all agree on", ("max(lengths)", "12")),
    "params_seeded_per_rank": ("the same seed", ("seed=rank", "seed=0")),
    "prefetch_queue_starves": ("an empty queue", ("3 if rank == 1 else 5", "5")),
    "rank0_only_checkpoint": (
        ON_ALL,
        ("if rank == 0:\n    whole", "whole"),
        ("    np.save", "if rank == 0:\n    np.save"),
    ),
    "rank0_prints_sharded_norm": (
        ON_ALL,
        ("float(jnp.linalg.norm(x))", "norm"),
        ("    if rank == 0", "    norm = float(jnp.linalg.norm(x))\n    if rank == 0"),
    ),
    "recv_waits_for_wrong_tag": ("Compute the tag in the same way", ("step + 1", "step")),
    "reduce_op_differs_between_branches": ("the same reduction", ("MPI.SUM", "MPI.MAX")),
    "reduction_op_differs": ("the same reduction", ('"max" if rank == 2 else "sum"', '"sum"')),
    "retrace_runs_host_allreduce": (
        "make it part of the program with mpi4jax",
        ("comm.allreduce(terms.shape[0])", "mpi4jax.allreduce(terms.shape[0], op=MPI.SUM, comm=comm)"),
    ),
    "ring_receives_before_sending": (
        "Use sendrecv",
        ("recv(field[-1:], source=left,", "sendrecv(field[-1:], field[-1:], source=left, dest=right,"),
        ("    mpi4jax.send(field[-1:], dest=right, comm=comm)\n", ""),
    ),
    "skipped_barrier_before_finally": ("Every rank must make the same calls", ("if rank > 0:", "if True:")),
    "stuck_while_tracing": ("static arguments fixed", ("3 if", "2 if")),
    "subcommunicator_cycle": (
        "in one agreed order",
        ("pairs[rank], pairs[(rank - 1) % 3]", "pair for pair in pairs if pair"),
    ),
    "uneven_data_loader": (AGREE, ("in my_batches:", "in my_batches[: len(dataset) // jax.process_count()]:")),
    "warmup_on_one_rank_only": ("from the same line on all ranks", ("if jax.process_index() == 0:", "if True:")),
    "weights_seeded_per_rank_in_main": ("the same seed", ("initial(rank)", "initial(0)")),
    "while_loop_local_trip_count": (
        "for example with pmax",
        ("jnp.max(r) > 1.0", 'jax.lax.pmax(jnp.max(r), "data") > 1.0'),
    ),
    # These plant a fault of the machine or of the input, which no change to the program mends.
    "error_beside_a_deadlock": ("Use sendrecv",),
    "one_device_never_reaches_pmean": ("a host callback",),
    "rank_freezes_inside_step": ("SIGCONT",),
    "rank_killed_mid_run": ("dmesg",),
}
# For corrected cases that state no result of their own: an expression and its value.
RESULTS = {
    "device_put_of_uninitialised_padding": ("int(on_device.sum())", 14),
    "isend_buffer_reused_without_wait": ("block.mean()", "rank or 2"),
    "one_rank_resumes_from_older_step": ("first", 6),
    "debug_nans_hidden_by_a_mean": ("step", 4),
    "debug_nans_with_nan_on_one_host": ("float(out.mean())", np.log(6) / 6),
    "empty_rank_skips_collective_write": ("total", 200),
    "evaluation_decided_by_local_clock": ("float(train(w).sum())", 6),
    "halo_loop_stops_on_local_residual": ("sweep", 6),
    "halo_receives_from_wrong_side": ("right", "(rank + 1) % 3"),
    "reduce_op_differs_between_branches": ("top", "2 * (comm.rank == 0)"),
    "ring_receives_before_sending": ("shift(jnp.full(4, rank))[0]", "left"),
    "skipped_barrier_before_finally": ("jax.process_count()", 3),
    "while_loop_local_trip_count": ("float(out.max() <= 1)", 1),
    "barrier_name_differs": ("number", 2),
    "first_collective_on_one_rank": ("float(np.asarray(count_devices(jnp.ones(1)))[0])", 3),
    "loader_raises_on_one_rank": ("float(jnp.mean(batch))", 7.5),
    "netket_observable_on_rank0_only": ("float(state.expect(energy).mean.real < 0)", 1),
    "padded_to_local_max_length": ("float(tokens_per_position(batch).sum())", 27),
    "prefetch_queue_starves": ("float(local[0])", 4),
    "rank0_only_checkpoint": ("float(whole.mean())", 2 * 0.9**3),
    "rank0_prints_sharded_norm": ("step", 7),
    "uneven_data_loader": ("float(evaluate(batch))", np.mean(np.arange(24, 36) ** 2)),
    "warmup_on_one_rank_only": ("float(loss(x))", 1),
    "early_stop_on_local_loss": ("float(w)", 2 + 6 / 2**7),
    "gradient_leaves_reordered": ("float(total['kernel'].sum())", 108),
    "recv_waits_for_wrong_tag": ("step", 2),
    "retrace_runs_host_allreduce": ("float(mean)", 5),
    "subcommunicator_cycle": ("float(value[0] > 2)", 1),
}
CHECK = "\nimport numpy as np\nif 'expected' in globals(): np.testing.assert_allclose(result, expected, rtol=1e-4)\n"


def ends_the_cluster(case):
    return case.name in ("rank_killed_mid_run", "rank_freezes_inside_step", "checkpoint_folder_named_by_local_clock")


def marks(case):
    if "netket" in case.needs:  # half a minute each, and a tutorial runs NetKet too
        return [pytest.mark.exhaustive]
    return [pytest.mark.slow] if case.name == "checkpoint_folder_named_by_local_clock" else []


IN_ORDER = [
    pytest.param(case, id=case.name, marks=marks(case))
    for case in sorted(CASES, key=lambda case: (case.runtime, case.ranks, case.devices, ends_the_cluster(case)))
]


@pytest.mark.parametrize("case", IN_ORDER)
def test_a_case_gets_its_verdict_and_following_the_advice_mends_it(pool, case, tmp_path):
    for package in case.needs + ["mpi4py"] * (case.runtime == "mpi"):
        if not importlib.util.find_spec(package.partition("-")[0]):
            pytest.skip(f"{package} is not installed")

    def ranks():
        # Import and compile what it can beforehand, so that a short timeout meets only the planted fault.
        setup = f"import os; os.chdir({str(tmp_path)!r})\nimport jax.numpy as jnp; jnp.ones(3).sum()"
        return pool.get(case.ranks, case.runtime, case.devices, setup=setup)

    first = ranks()
    report = first.run(case.source + (CHECK if case.plain == "ok" else ""), timeout=case.timeout, nans=case.nans)
    case.check(report)
    case.check_wording(report)
    check_that_only_the_structure_counts(report)
    assert str(allranks.load(first.session.save(tmp_path / "trace"))) == str(report) or not report.findings
    if case.cause == "none":
        return
    advice, *changes = CORRECTIONS[case.name]
    assert advice in str(report)
    is_stuck = case.cause == "runtime" or ends_the_cluster(case)
    if is_stuck and case.name != "while_loop_local_trip_count":
        pool.close()
    source = case.source
    for wrong, right in changes:
        assert wrong in source
        source = source.replace(wrong, right)
    if case.name in RESULTS:
        source += "\nimport numpy as np\nresult, expected = {}, {}".format(*RESULTS[case.name])
    if changes:
        (ranks() if is_stuck else first).healthy(source + "\nassert 'expected' in globals()" + CHECK, nans=case.nans)
