"""The JAX cases and the doctor, on this machine's GPUs: `make test-gpu`."""

import psutil
import pytest

from allranks.cluster.doctor import examine
from tests.ranks import CASES, JAX_SETUP

pytestmark = pytest.mark.gpu

LONE_COMPILATIONS = ("rank0_prints_sharded_norm", "padded_to_local_max_length")
ONLY_ON_CPUS = ("warmup_on_one_rank_only",)  # gloo alone pairs programs by their source lines
JAX_CASES = sorted(
    (case for case in CASES if case.runtime == "jax" and case.name not in ONLY_ON_CPUS),
    key=lambda case: (case.ranks, case.devices),
)


@pytest.mark.parametrize("case", [case for case in CASES if case.name in LONE_COMPILATIONS], ids=lambda case: case.name)
def test_a_lone_compilation_gets_its_verdict_without_a_timeout_and_the_ranks_go_on(on_gpus, case):
    ranks = on_gpus(case.ranks)
    case.check(ranks.run(case.source, timeout=None))
    ranks.healthy(case.fixed_source, timeout=200)


def test_the_doctor_finds_the_collectives_working(on_gpus):
    result = examine(on_gpus(2).session, 120)
    assert result.healthy, result.text


@pytest.mark.parametrize("case", JAX_CASES, ids=lambda case: case.name)
def test_a_case_gets_its_verdict(on_gpus, case):
    case.skip_unless_installed()
    # Tuning takes its time, so a short timeout would meet that before the planted fault.
    timeout = max(case.timeout, 30) if case.cause != "none" else 200
    case.check(on_gpus(case.ranks, case.devices).run(case.checked_source, timeout=timeout, nans=case.nans))


def test_local_ranks_meet_over_loopback_and_the_gpu_plugin_knows_our_timers(on_gpus):
    ranks = on_gpus(2)
    ranks.healthy(f"{JAX_SETUP}\nassert float(x.sum()) == 6 and 'xla_gpu_executable_term' in os.environ['XLA_FLAGS']")
    processes = [psutil.Process(survey.pid) for survey in ranks.session.ranks.surveys.values()]
    listening = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN}
    assert listening == {"127.0.0.1"}


def test_a_deserialised_executable_fits_the_one_that_its_peer_compiled(on_gpus):
    ranks = on_gpus(2)
    ranks.healthy(f"""{JAX_SETUP}
from jax.experimental.serialize_executable import deserialize_and_load, serialize
compiled = jax.jit(lambda x: (x * 3).sum()).lower(x).compile()
step = deserialize_and_load(*serialize(compiled), execution_devices=jax.devices()) if rank == 1 else compiled
""")
    assert ranks.healthy("assert [float(step(x)) for _ in range(3)] == [18] * 3", timeout=30).notes == []
