import pandas as pd

from allranks.diagnosis.evidence import Evidence
from allranks.trace.records import ANY, State
from allranks.views import tables
from allranks.views.tables import events_frame
from tests.made_up import Job
from tests.views.scenes import extra_norm


def shapes_frame(cell):
    return tables.shapes_frame(Evidence(cell))


def test_events_have_one_row_per_record_with_ids_looked_up():
    frame = events_frame(extra_norm())
    assert frame["rank"].value_counts().to_dict() == {0: 8, 1: 9, 2: 8}
    assert frame.iloc[2].dropna().to_dict() == {
        **{"rank": 0, "kind": "collective", "state": "done", "operation": "solve", "shape": "f32[6,4]"},
        **{"group": "0-2", "position": 2, "file": "train.py", "line": 4, "start": 0.003, "end": 0.0035},
    }


def test_an_open_record_has_no_end():
    frame = events_frame(extra_norm())
    assert frame[frame["end"].isna()]["operation"].tolist() == ["step", "norm", "step"]


def test_messages_have_peers_and_tags_unless_any_will_do():
    frame = events_frame(Job(2).send(0, 1, tag=7).receive(1, ANY, tag=ANY, state=State.ENTERED).cell())
    assert frame[["kind", "shape", "peer", "tag"]].values.tolist() == [
        ["send", "f32[4]", 1, 7],
        ["receive", "f32[4]", pd.NA, pd.NA],
    ]


def test_a_cell_without_records_gives_empty_tables_with_their_columns():
    cell = Job(2).cell()
    assert events_frame(cell).shape == (0, 14)
    assert shapes_frame(cell).shape == (0, 1)


def test_shapes_have_a_column_for_each_set_of_ranks_that_agree():
    frame = shapes_frame(extra_norm())
    assert len(frame) == 7
    assert frame.loc["0-2", 7].to_dict() == {"ranks 0,2": "all-reduce f32[4]", "rank 1": "all-reduce f32[]"}


def test_the_same_collective_from_another_line_shares_its_column():
    frame = shapes_frame(Job(2).launch([0], line=1).launch([1], line=2).cell())
    assert frame.to_dict("list") == {"ranks 0-1": ["all-reduce f32[4]"]}


def test_a_rank_has_no_shape_in_a_group_where_it_made_no_call():
    job = Job(3).mpi([0, 1], count=2, members=[0, 1], group="pair").mpi([0, 1], count=8)
    frame = shapes_frame(job.cell())
    assert frame["ranks 0-1"].to_dict() == {
        ("0-2", 1): "Allreduce f32[8] SUM",
        ("pair (0-1)", 1): "Allreduce f32[2] SUM on pair",
    }
    assert frame["rank 2"].isna().all()
