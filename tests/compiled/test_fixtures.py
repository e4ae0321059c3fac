import subprocess
import sys
from pathlib import Path


def test_the_stored_programs_are_read_rightly():
    """In a process of their own: they import JAX, and other tests check that a notebook's process never does."""
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("fixture_checks.py")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stdout + result.stderr
