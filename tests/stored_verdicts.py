"""Print the verdict on every cell of some stored traces, to compare two versions of the diagnosis with diff.

mkdir traces; KEEP_TRACES=traces make test accuracy
python -m tests.stored_verdicts traces > before.txt
"""

import argparse
from pathlib import Path

from allranks.diagnosis.verdict import diagnose
from allranks.report import Report
from allranks.trace import layout
from allranks.trace.reading.load import load_run


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--text", action="store_true", help="print each verdict whole")
    arguments = parser.parse_args()
    for manifest in sorted(arguments.folder.rglob(layout.MANIFEST)):
        run = load_run(manifest.parent)
        for number in run.cell_numbers():
            cell = run.cell(number)
            report = Report(cell, diagnose(cell))
            findings = [(f.cause, f.culprits, f.site and f.site.line, f.position) for f in report.findings]
            print(manifest.parent.name, number, findings, f"{len(report.notes)} notes")
            if arguments.text:
                print(report)


if __name__ == "__main__":
    main()
