import html
import re
import subprocess
import sys

from allranks.diagnosis.divergence.readings import ConditionValue
from allranks.diagnosis.divergence.why import Reason
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Side
from allranks.diagnosis.findings import Finding, Verdict
from allranks.diagnosis.state.stacks import MergedStack
from allranks.diagnosis.verdict import diagnose
from allranks.trace.cause import Cause
from allranks.trace.entries.base import Frame
from allranks.views.html import table_html, verdict_html
from allranks.views.text import verdict_text
from tests.made_up import Job
from tests.views.scenes import HOSTILE, SPELLED, extra_norm, hostile


def words(markup):
    return html.unescape(re.sub("<[^>]*>", " ", markup)).split()


def highlighted(markup):
    return [words(row) for row in re.findall('<tr style="background:rgba.*?</tr>', markup)]


def test_a_verdict_has_the_words_of_its_text():
    cell = extra_norm()
    verdict = diagnose(cell)
    assert words(verdict_html(cell, verdict)) == verdict_text(cell, verdict).split()


def test_only_the_culprits_row_is_highlighted():
    cell = extra_norm()
    (row,) = highlighted(verdict_html(cell, diagnose(cell)))
    assert row[:4] == ["rank", "1", "all-reduce", "f32[]"]


def test_a_healthy_cell_has_only_its_quiet_line_and_notes():
    cell = Job(2).end().cell()
    markup = verdict_html(cell, Verdict(Evidence(cell), notes=("rank 1 is slow",), collectives=3, compiles=1))
    assert " ".join(words(markup)) == "no divergence: 2 ranks, 3 collectives, 1 compile note: rank 1 is slow"


def test_markup_and_escapes_stay_text():
    for markup in (verdict_html(*hostile()), table_html([HOSTILE], [[HOSTILE]])):
        assert SPELLED in html.unescape(markup)
        assert not re.search("<script|<img|<style|\x1b", markup)


def test_an_enormous_verdict_stays_small_and_says_what_it_leaves_out():
    long = '"' * 5_000
    frame = Frame(long, 1, long, long)
    sides = tuple(Side((rank,), long, long, frame, (long,) * 30) for rank in range(50))
    stacks = (MergedStack((0,), long, (frame,) * 50),) * 50
    reason = Reason((0, 1), [ConditionValue(long, {0: long, 1: "1"})] * 50, frame)
    finding = Finding(long, sides, (long,) * 50, long, cause=Cause.ORDER, site=frame, stacks=stacks, reason=reason)
    verdict = Verdict(Evidence(Job(2).cell()), (finding,) * 20, (long,) * 50)
    markup = verdict_html(Job(2).cell(), verdict)
    assert len(markup.encode()) < 50_000
    assert "and 19 more findings" in markup


def test_a_long_table_keeps_its_marked_rows():
    markup = table_html(["leaf"], [[f"w{number}"] for number in range(5_000)], marked=[4_321])
    assert highlighted(markup) == [["w4321"]]
    assert "and 4,900 more rows" in markup


def test_the_output_of_a_cell_needs_no_heavy_library():
    code = "import sys, allranks.views.html; print({'pandas', 'plotly', 'PIL', 'ipywidgets'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
