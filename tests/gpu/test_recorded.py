"""The healthy JAX programs under `record`, with all ranks on this machine's first GPU: `make test-gpu`."""

import pytest

import allranks
from tests.gpu.conftest import ON_GPUS, SHARED
from tests.healthy.launching import PROGRAMS, Program, answers, unexpected
from tests.ranks import ALLRANKS

pytestmark = pytest.mark.gpu

NEED_TWO_GPUS_A_RANK = ("jax_fsdp_accumulation", "jax_mcmc_chains")
FIT = [path for path in PROGRAMS if path.stem.startswith("jax") and path.stem not in NEED_TWO_GPUS_A_RANK]


class ProgramOnOneGpu(Program):
    """A process sees the GPU only once, so each of the program's devices gets a rank."""

    def __init__(self, path, tmp_path):
        super().__init__(path, tmp_path)
        self.size, self.devices = self.size * self.devices, 1

    def with_variables(self, address, rank):
        variables = {**ON_GPUS, **SHARED, "NCCL_HOSTID": f"rank-{rank}", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
        return [*super().with_variables(address, rank), *(f"{name}={value}" for name, value in variables.items())]


@pytest.mark.usefixtures("gpus")
@pytest.mark.parametrize("path", FIT, ids=lambda path: path.stem)
def test_a_healthy_program_gets_no_alarm(path, tmp_path):
    program = ProgramOnOneGpu(path, tmp_path)
    statuses, output = program.launch("record", program.on_each_rank(ALLRANKS, "record", "--out", "t", "job.py"))
    report = allranks.load(tmp_path / "record" / "t")
    found = (statuses, len(answers(output)), report.cause, unexpected(report.notes))
    assert found == ({0}, program.size, "none", []), f"{output}\n{report}"
