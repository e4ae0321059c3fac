"""The parts of `python -m tests.accuracy`. Each runs one kind of generated program, and yields the wrong verdicts."""

import itertools
import re
from pathlib import Path

from tests.accuracy import generated, generated_values, planted_delays
from tests.invariance import check_that_only_the_structure_counts
from tests.ranks import Case

RANDOM_PARTS = [
    f"{runtime}-{kind}{mode}"
    for runtime in ("jax", "mpi")
    for kind in ("healthy", "faulty")
    for mode in ("", "-no-guard")
]
SILENT_PARTS = ["jax-silent", "mpi-silent"]
PARTS = [*RANDOM_PARTS, *SILENT_PARTS, "matrix", "jax-delays", "mpi-delays", "jax-balanced", "mpi-balanced"]
BALANCED = [Case(path) for path in sorted(Path(__file__).parent.with_name("balanced").glob("*.py"))]


def wrong_verdicts(pool, programs, *, size, runtime, setup, guard):
    """Run these named programs, and yield a description of each wrong verdict.

    The cluster is set up again only when a program has broken it.
    """
    ranks = None
    for name, program in programs:
        if ranks is None or ranks.session.trouble():
            ranks = pool.get(size, runtime, setup=setup)
        report = ranks.run(program.source, guard=guard, timeout=20, nans=program.nans)
        check_that_only_the_structure_counts(report)
        if fault := program.fault_in(report):
            yield f"{name}: {fault}\n{program.source}\n{report}"


def random_part(pool, part, seeds):
    """Yield the wrong verdicts on one of the `RANDOM_PARTS`: programs that are healthy, or have a planted fault."""
    runtime, kind, *mode = part.split("-")
    for size in sorted({generated.ranks_for(seed) for seed in seeds}):
        programs = [
            (f"seed {seed}", generated.random_program(seed, runtime, faulty=kind == "faulty", salt=part))
            for seed in seeds
            if generated.ranks_for(seed) == size
        ]
        setup = generated.SETUPS[runtime]
        yield from wrong_verdicts(pool, programs, size=size, runtime=runtime, setup=setup, guard=not mode)


def silent_part(pool, part, seeds):
    """Yield the wrong verdicts on one of the `SILENT_PARTS`: programs with wrong values, and their healthy twins."""
    runtime = part.partition("-")[0]
    for size in sorted({generated.ranks_for(seed) for seed in seeds}):
        own = (seed for seed in seeds if generated.ranks_for(seed) == size)
        programs = [(f"seed {seed}", program) for seed in own for program in generated_values.twins(seed, runtime)]
        setup = generated_values.SETUPS[runtime]
        yield from wrong_verdicts(pool, programs, size=size, runtime=runtime, setup=setup, guard=True)


def matrix_part(pool, entries):
    """Yield the wrong verdicts on each kind of fault in each collective of mpi4jax, and on their healthy twins."""
    programs = [pair for name, faulty, twin in entries for pair in ((name, faulty), (f"twin of {name}", twin))]
    yield from wrong_verdicts(pool, programs, size=3, runtime="mpi", setup=generated.MATRIX_SETUP, guard=True)


def delays_part(pool, runtime, programs):
    """Yield the wrong verdicts on planted delays. The gain is measured, by running the loop without any."""
    for size, own in itertools.groupby(programs, key=lambda program: program.size):
        ranks = pool.get(size, runtime, setup=planted_delays.setup(runtime))
        ranks.healthy(planted_delays.Planted(runtime, size).source)
        undelayed = planted_delays.calm_seconds(ranks.pull("np.array(ends)")[0])
        for number, program in enumerate(own):
            report = ranks.run(program.source, guard=bool((number + size) % 2))
            loop_seconds = planted_delays.calm_seconds(ranks.pull("np.array(ends)")[0])
            gain = loop_seconds - undelayed
            print(f"  {program}: {program.seconds_in(report):.2f} s for a gain of {gain:.2f} s", flush=True)
            if fault := program.fault_in(report, gain, loop_seconds):
                yield f"{program}: {fault}\n{report}\n{report.delays}"


def balanced_part(pool, cases):
    """Yield the verdicts that speak of a delay or of memory, on programs in which no rank holds up or grows."""
    for case in sorted(cases, key=lambda case: case.ranks):
        report = pool.get(case.ranks, case.runtime, case.devices).run(case.source)
        if report.cause != "none" or re.search("held the job up|memory", " ".join(report.notes)):
            yield f"{case.name}:\n{report}"
