import os
import shutil
import subprocess

import pytest

# With JAX_PLATFORMS_UNDER_TEST=cpu these tests check their own workings on a machine without a GPU.
PLATFORM = os.environ.get("JAX_PLATFORMS_UNDER_TEST", "cuda,cpu")  # callbacks need the CPU
ON_GPUS = {"JAX_PLATFORMS": PLATFORM, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# NCCL refuses two ranks on one GPU, unless it takes them for different hosts. It reads this at the first collective.
OWN_HOST = "import os; os.environ['NCCL_HOSTID'] = f'rank-{os.getpid()}'\n"
SHARED = {"JAX_LOCAL_DEVICE_IDS": "0", "NCCL_IB_DISABLE": "1"}


@pytest.fixture(scope="session")
def gpus():
    if PLATFORM == "cpu":
        return 1
    listing = shutil.which("nvidia-smi") and subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    count = sum(line.startswith("GPU ") for line in (listing or "").splitlines())
    return count or pytest.exit("These tests need an NVIDIA GPU, and `nvidia-smi -L` lists none.", 2)


@pytest.fixture
def on_gpus(pool, gpus, tmp_path):
    """Gives ranks with a GPU each if there are enough, and otherwise all on the first."""

    def start(n, devices=1, **variables):
        env = ON_GPUS | variables
        setup = f"import os; os.chdir({str(tmp_path)!r})\nimport jax.numpy as jnp; jnp.ones(3).sum()"
        if n * devices <= gpus:
            return pool.get(n, devices=devices, env=env, setup=setup)
        if devices > 1:
            pytest.skip(f"it needs {n * devices} GPUs")
        return pool.get(n, env=env | SHARED, setup=OWN_HOST + setup)

    return start
