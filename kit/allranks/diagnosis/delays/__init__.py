"""Say which ranks held the job up, by how much, where and why. `Evidence.delays` has the result, a `table.Delays`.

A rank's time in its loop consists of *waits*, in its calls, and of the *gaps* between those. Its *workload* is the time
that it would need if it never waited for another rank. The job takes as long as the largest workload, so it would gain
what that exceeds the others' by. No wait is charged to the rank that is waited for, so one that only passes a delay on
is not blamed, and no two clocks are compared.

Ranks that keep meeting are a *team*, and those of a team that do the same work are *peers*. A *spot* is a line and what
a rank did there, such as computing. A *holdup* is some ranks, the seconds that they cost, and the spots of those.

    `timings`    gets each rank's sums (`trace/timing` makes them), and `workloads` works out the workloads
    `peers`      finds the teams and the peers
    `late`       finds the peers with larger workloads than the rest
    `phases`     finds those with equal workloads that are slow in different parts of a step
    `pauses`     finds those with equal workloads that pause in different steps
    `spots`      says on which lines the time was lost, and `gaps` between which calls and in how many steps
    `certainty`  says how much of that could be chance, or the machine's doing
    `judgement`  puts it all together, and decides what deserves a note
    `wording`    writes the note, and `timeline` places the loss in time for the pictures
"""
