"""What a job's agent writes to the log, for a trace that is made up."""

import shlex

from allranks.agent.to_storage.judge import Judge
from allranks.agent.to_storage.placement import RankPlace
from allranks.agent.to_storage.trace_copy import TraceCopy
from allranks.trace.storage import locate
from tests.made_up import Job
from tests.on_disk import write_cell


def test_the_command_under_a_verdict_quotes_the_folder(tmp_path, capfd):
    cell = Job(2).launch([0]).end([1]).cell()
    copy = TraceCopy({})
    copy.move_to(RankPlace(locate(write_cell(tmp_path / "Ada's runs; $HOME", cell)), rank=0, size=2))
    Judge(copy, timeout=1, abort=False).look_for_hang(copy.place, is_waiting=True)
    command = capfd.readouterr().err.partition("For the timeline: ")[2]
    assert shlex.split(command) == ["allranks", "report", str(copy.place.folder), "--html", "report.html"]
