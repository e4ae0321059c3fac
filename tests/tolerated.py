"""A pytest plugin that fails a test during which allranks survived an error that it did not expect.

Every process of the kit appends such errors to one file, whose name it inherits. A test that provokes one names the
action that fails, as in `@pytest.mark.tolerates("look inside")`.
"""

import json
import os
import tempfile

import pytest

from allranks.verbose import FAULTS_VARIABLE

_FILE = pytest.StashKey()


def pytest_configure(config):
    file = tempfile.NamedTemporaryFile("rb", prefix="allranks-faults-")  # noqa: SIM115
    os.chmod(file.name, 0o622)  # some tests run their ranks as another user
    os.environ[FAULTS_VARIABLE] = file.name
    config.stash[_FILE] = file
    config.add_cleanup(file.close)
    config.addinivalue_line("markers", "tolerates(*actions): allranks may fail at actions that start with these words")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    text = "\n".join(_undeclared_faults(item))
    if not text:
        return report
    if report.failed:
        report.sections.append(("Errors that allranks tolerated", text))
    else:
        report.outcome = "failed"
        report.longrepr = text
    return report


def _undeclared_faults(item):
    """Describe the errors that were written since the last look, and that this test does not declare."""
    declared = ()
    for mark in item.iter_markers("tolerates"):
        declared += mark.args
    texts = []
    for line in item.config.stash[_FILE].readlines():
        fault = json.loads(line)
        text = f"allranks could not {fault['action']}, and tolerated this:\n{fault['traceback']}"
        if not fault["action"].startswith(declared) and text not in texts:  # all ranks tend to fail alike
            texts.append(text)
    return texts
