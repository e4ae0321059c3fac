"""Say which ranks held the job up, by how much, where and why. `Evidence.delays` has the result, a `table.Delays`.

    `timings`    gets each rank's sums, which rest on its own clock alone
    `loads`      makes of them the time that each rank would need if it never waited for another
    `peers`      says which ranks can be compared
    `late`       finds those that need longer than the rest, be it only in some `phases` of a step
    `turns`      finds those that pause at different times
    `spots`      and `gaps` say where their time went, and `certainty` whether that could be the machine's doing
    `judgement`  puts it all together, and `wording` into words
    `stretches`  is for the timeline

A wait is never charged to the rank that is waited for. So a rank that only passes a delay on is not blamed.
"""
