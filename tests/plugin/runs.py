"""Run one of the suites in a pytest of its own, and read what came of it."""

import os
import shutil
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import platformdirs
import psutil

SUITES = Path(__file__).with_name("suites")
CACHE = platformdirs.user_cache_dir()  # read before pytester moves the home folder, so that the MPI shim is found
INI = "[pytest]\npythonpath = src\nfilterwarnings = error\njunit_logging = all\njunit_family = xunit1\n"


class Case(NamedTuple):
    outcome: str
    message: str
    text: str
    xml: ElementTree.Element


def prepare(pytester, *suites):
    pytester._monkeypatch.setenv("XDG_CACHE_HOME", CACHE)
    # Plugins that the suites do not need, and that each rank would take time to load.
    pytester._monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:hypothesispytest -p no:nbval -p no:jaxtyping -p no:anyio")
    pytester.makeini(INI)
    (pytester.mkdir("src") / "helper.py").write_text("SIZE = 5")
    folder = pytester.mkdir("checks")
    shutil.copy(SUITES / "shared.py", folder / "conftest.py")
    for suite in suites:
        shutil.copy(SUITES / f"{suite}.py", folder / f"test_{suite}.py")
    return folder


def run(pytester, *arguments):
    result = pytester.runpytest_subprocess(f"--junitxml={pytester.path}/junit.xml", *arguments, timeout=200)
    return Run(pytester.path, result.stdout.str(), result.ret)


class Run:
    def __init__(self, folder, output, status):
        self.folder, self.output, self.status = folder, output, status
        self.cases = {}
        for case in ElementTree.parse(folder / "junit.xml").iter("testcase"):
            ending = next((child for child in case if child.tag in ("failure", "error", "skipped")), None)
            if ending is None:
                self.cases[case.get("name")] = Case("passed", "", "", case)
            else:
                outcome = "xfailed" if ending.get("type") == "pytest.xfail" else ending.tag
                self.cases[case.get("name")] = Case(outcome, ending.get("message"), ending.text or "", case)
        notes = folder / "notes.txt"
        self.notes = [tuple(line.split()) for line in notes.read_text().splitlines()] if notes.exists() else []
        self.counts = Counter(text for text, _ in self.notes)
        self.left_running = [p for p in psutil.process_iter(["cwd"]) if _started_in(p, folder)]

    def __getitem__(self, name):
        return self.cases[f"test_{name}"]

    def pids(self, note):
        return {pid for text, pid in self.notes if text == note}


def _started_in(process, folder):
    return process.pid != os.getpid() and Path(process.info["cwd"] or "/").is_relative_to(folder)


def place(suite, comment):
    """The file and line that end with this comment."""
    lines = (SUITES / f"{suite}.py").read_text().splitlines()
    [number] = [number for number, line in enumerate(lines, 1) if line.endswith(f"# {comment}")]
    return f"test_{suite}.py:{number}"
