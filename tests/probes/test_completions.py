"""The watcher of launches, on one device."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "check",
    [
        "an_unfinished_launch_hides_no_other_and_its_dropped_result_is_not_kept",
        "closing_ends_the_thread_even_while_a_launch_runs",
    ],
)
def test_completions(check, pytestconfig):
    command = [sys.executable, "-m", "tests.probes.completion_checks", check]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)
