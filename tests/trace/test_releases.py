"""The traces of earlier releases open whole, and give the verdicts that those releases gave.

`format-1` was written by commit 4f53068, and `format-1-a4e341e` by that commit: saved notebooks, and recorded jobs
with a hang and a death. Each `verdicts.json` is what the same commit made of them. Never change these files.
"""

import json
import re
from pathlib import Path
from typing import get_args

import msgspec
import pytest

from allranks.diagnosis.verdict import diagnose
from allranks.report import Report
from allranks.trace import records
from allranks.trace.entries.status import StatusEntry
from allranks.trace.reading.load import load_run
from allranks.trace.tables import Source, TableEntry

RELEASES = sorted(Path(__file__).parent.glob("format-1*"))
TRACES = sorted(manifest.parent for manifest in Path(__file__).parent.glob("format-1*/*/trace.json"))
STATUS_CLASSES = {kind.__struct_config__.tag: kind for kind in get_args(StatusEntry)}
each_trace = pytest.mark.parametrize("trace", TRACES, ids=lambda trace: trace.name)


def verdicts():
    for release in RELEASES:
        for verdict in json.loads((release / "verdicts.json").read_text()):
            yield pytest.param(release / verdict["trace"], verdict, id=f"{verdict['trace']}-{verdict['cell']}")


def lines_of(journal):
    return [json.loads(line) for line in journal.read_text().splitlines()]


def as_far_as_stored(value, stored):
    """Turn a decoded value back into JSON, with the fields that the stored one has. A lost field raises."""
    if isinstance(value, msgspec.Struct):
        fields = {"entry": value.__struct_config__.tag, **msgspec.structs.asdict(value)}
        return {name: as_far_as_stored(fields[name], part) for name, part in stored.items()}
    if isinstance(value, tuple):
        return [as_far_as_stored(item, part) for item, part in zip(value, stored, strict=True)]
    return json.loads(json.dumps(value))


def test_both_releases_are_there():
    assert [trace.parent.name for trace in TRACES] == ["format-1"] * 2 + ["format-1-a4e341e"] * 6


@each_trace
def test_every_status_line_is_read_with_all_its_fields(trace):
    run = load_run(trace)
    for rank in range(run.size):
        lines = lines_of(trace / f"rank-{rank}" / records.STATUS)
        for tag in {line["entry"] for line in lines}:
            stored = [line for line in lines if line["entry"] == tag]
            entries = run.ranks[rank].all(STATUS_CLASSES[tag])
            assert as_far_as_stored(tuple(entries), stored) == stored


@each_trace
def test_every_line_of_the_tables_is_read_with_all_its_fields(trace):
    run = load_run(trace)
    tables = run.cell(1).tables
    known = [*tables.operations.values(), *tables.sites.values(), *tables.groups.values(), *tables.counts.values()]
    known += [Source(file, text) for file, text in tables.sources.items()]
    for journal in trace.glob(f"rank-*/{records.TABLES}"):
        for stored in lines_of(journal):
            stored.pop("id", None)
            entry = msgspec.convert(stored, TableEntry, str_keys=True)
            assert as_far_as_stored(entry, stored) == stored
            assert entry in known


@each_trace
def test_every_record_is_read_and_has_its_tables(trace):
    run = load_run(trace)
    cells = [run.cell(number, past_cut=True) for number in run.cell_numbers()]
    for rank in range(run.size):
        rings = trace.glob(f"rank-{rank}/*.ring")
        written = sum(records.HEADER.unpack_from(ring.read_bytes())[-1] for ring in rings)
        assert sum(len(cell.ranks[rank].events) for cell in cells) == written > 0
    for cell in cells:
        tables = {"operation": cell.tables.operations, "site": cell.tables.sites, "group": cell.tables.groups}
        for seen in cell.ranks.values():
            for field, table in tables.items():
                assert set(seen.events[field].tolist()) <= {0, *table}


@pytest.mark.parametrize(("trace", "given"), list(verdicts()))
def test_each_cell_gets_the_verdict_that_its_release_gave(trace, given):
    cell = load_run(trace).cell(given["cell"])
    report = Report(cell, diagnose(cell))
    assert (report.cause, report.culprits) == (given["cause"], given["culprits"])
    if report.findings:
        assert (list(report.site), report.findings[0].position) == (given["site"], given["position"])
    assert len(report.events) == given["records"]
    assert (cell.gaps, cell.damaged, cell.untraced) == ((), set(), set())
    assert not re.search("damaged|torn|missing", " ".join(report.notes))


def test_a_saved_notebook_still_says_why():
    cell = load_run(RELEASES[1] / "jax-notebook").cell(5)
    assert re.search(r"step < batches.*batches +3 on rank 0, 2 on rank 1", str(Report(cell, diagnose(cell))), re.DOTALL)
