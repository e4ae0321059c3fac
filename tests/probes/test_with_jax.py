"""Run the checks that import JAX, which pytest's own process must never do."""

import os
import subprocess
import sys
from pathlib import Path


def test_the_probes_on_the_installed_jax():
    files = sorted(Path(__file__).parent.glob("*_checks.py"))
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *files]
    result = subprocess.run(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
