"""Each real failure gets its verdict, and its correction then runs on the same ranks."""

import importlib.util

import numpy as np
import pytest

from tests.ranks import CASES

# What a user would change after reading the verdict.
CORRECTIONS = {
    "barrier_name_differs": ("len(on_local_disk)", "2"),
    "first_collective_on_one_rank": ("if rank == 0:", "if True:"),
    "host_value_baked_into_program": ('{"rate": 0.5} if rank == 0 else {}', "{}"),
    "loader_raises_on_one_rank": ("5 n/a", "5 6"),
    "mesh_order_differs": ("-1 if jax.process_index() == 1 else 1", "1"),
    "netket_observable_on_rank0_only": ("if jax.process_index() == 0:", "if True:"),
    "operands_in_set_order": ("in names:", "in sorted(names):"),
    "overlapping_submeshes_cycle": ("in pairs:", "in sorted(map(sorted, pairs)):"),
    "padded_to_local_max_length": ("max(lengths)", "12"),
    "params_seeded_per_rank": ("seed=rank", "seed=0"),
    "prefetch_queue_starves": ("3 if rank == 1 else 5", "5"),
    "rank0_only_checkpoint": ("if rank == 0:", "if True:"),
    "rank0_prints_sharded_norm": ("rank == 0 and ", ""),
    "stuck_while_tracing": ("3 if", "2 if"),
    "uneven_data_loader": ("dataset[rank ::", "dataset[rank:9:"),
    "warmup_on_one_rank_only": ("if jax.process_index() == 0:", "if True:"),
    "early_stop_on_local_loss": ("local_loss < 0.01", "step == 6"),
    "equal_size_leaves_swapped": ("if rank == 2:", "if False:"),
    "gradient_leaves_reordered": ("if rank == 1:", "if False:"),
    "recv_waits_for_wrong_tag": ("step + 1", "step"),
    "reduction_op_differs": ('"max" if rank == 2 else "sum"', '"sum"'),
    "retrace_runs_host_allreduce": ("comm.allreduce(terms.shape[0])", "12"),
    "subcommunicator_cycle": ("pairs[rank], pairs[(rank - 1) % 3]", "pair for pair in pairs if pair"),
}
# For corrected cases that state no result of their own: an expression and its value.
RESULTS = {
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
ENDS_BY_TIMEOUT = {"runtime", "blocked"}


def ends_the_cluster(case):
    return case.name in ("rank_killed_mid_run", "rank_freezes_inside_step")


IN_ORDER = [
    pytest.param(case, id=case.name, marks=[pytest.mark.slow] * ("netket" in case.needs))
    for case in sorted(CASES, key=lambda case: (case.runtime, case.ranks, case.devices, ends_the_cluster(case)))
]


@pytest.mark.parametrize("case", IN_ORDER)
def test_a_case_gets_its_verdict_and_its_correction_then_runs(pool, case, tmp_path):
    for package in case.needs:
        if not importlib.util.find_spec(package.partition("-")[0]):
            pytest.skip(f"{package} is not installed")
    ranks = pool.get(case.ranks, case.runtime, case.devices, setup=f"import os; os.chdir({str(tmp_path)!r})")
    waits = case.name == "stuck_while_tracing" or case.cause in ENDS_BY_TIMEOUT
    if waits:  # compile what it can beforehand, so that a short timeout meets only the planted fault
        ranks.healthy("import jax.numpy as jnp; jnp.ones(3).sum()")
    report = ranks.run(case.source + (CHECK if case.cause == "none" else ""), timeout=3 if waits else 120)
    case.check(report)
    if ends_the_cluster(case) or case.name == "one_device_never_reaches_pmean":
        pool.close()
    elif case.name in CORRECTIONS:
        wrong, right = CORRECTIONS[case.name]
        assert wrong in case.source
        stated = (
            "\nimport numpy as np\nresult, expected = {}, {}".format(*RESULTS[case.name])
            if case.name in RESULTS
            else ""
        )
        ranks.healthy(case.source.replace(wrong, right) + stated + "\nassert 'expected' in globals()" + CHECK)
