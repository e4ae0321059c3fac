"""Turn a cell into a verdict, with pure functions. `verdict.diagnose` is the way in.

`evidence` gathers what the folders find, each from those above it:

    state/       where each rank stands by itself
    pairing/     which records of different ranks stand for each other
    waiting/     who waits for whom
    divergence/  where the calls first differ, and which condition led there
    delays/      who held the job up, where and why
    memory/      whose memory grows, and how near it is to a limit
    numbers/     where two runs first give other numbers

Each module in `causes` finds `faults` in that evidence, and puts them into words; `logs` and `sightings` do the same
for what a log or a stack shows. `precedence` says which fault wins, `doubts` holds back what the evidence does not
decide, and `notes` adds what is no finding. `steps` and `hosts` say where in the job a fault lies. `findings` has the
result, and `timing` says when a watcher asks again.
"""
