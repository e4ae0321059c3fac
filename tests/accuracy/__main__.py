"""Run all generated programs on real ranks, and count the right verdicts: python -m tests.accuracy [PART ...]"""

import argparse
import os
import sys
import time

from tests.accuracy import generated, planted_delays
from tests.accuracy.parts import (
    BALANCED,
    PARTS,
    SILENT_PARTS,
    balanced_part,
    delays_part,
    matrix_part,
    random_part,
    silent_part,
)
from tests.ranks import Pool


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(PARTS)}")
    parser.add_argument("--seeds", type=int, default=200)
    arguments = parser.parse_args()
    os.environ.update(JAX_PLATFORMS="cpu", MPI4JAX_NO_WARN_JAX_VERSION="1")
    pool, failed, entries = Pool(), False, list(generated.matrix())
    try:
        for part in arguments.parts or PARTS:
            began, total = time.monotonic(), arguments.seeds
            runtime, _, kind = part.partition("-")
            if part == "matrix":
                total, wrong = 2 * len(entries), matrix_part(pool, entries)
            elif kind == "delays":
                programs = planted_delays.programs(runtime)[:total]
                total, wrong = len(programs), delays_part(pool, runtime, programs)
            elif kind == "balanced":
                cases = [case for case in BALANCED if case.runtime == runtime]
                total, wrong = len(cases), balanced_part(pool, cases)
            elif part in SILENT_PARTS:
                total, wrong = total // 2 * 2, silent_part(pool, part, range(total // 2))
            else:
                wrong = random_part(pool, part, range(total))
            right = total
            for text in wrong:
                print(text, end="\n\n", flush=True)
                right, failed = right - 1, True
            print(f"{part}: {right} of {total} right, in {time.monotonic() - began:.0f} s", flush=True)
    finally:
        pool.close()
    return failed


if __name__ == "__main__":
    sys.exit(main())
