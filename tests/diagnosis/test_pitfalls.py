from allranks.diagnosis.verdict import diagnose
from allranks.views.text import verdict_text
from tests.made_up import Job


def test_a_missing_file_with_a_time_in_its_name_is_not_taken_for_a_checkpoint():
    message = "[Errno 2] No such file or directory: '/data/2024-05-01T12-00/shard.npy'"
    cell = Job(2).launch([0, 1]).raises([1], "FileNotFoundError", message).end([0]).cell()
    text = verdict_text(cell, diagnose(cell))
    assert "If each rank builds that name from its own clock" in text
    assert "checkpoint" not in text
