"""Notice the faults that let a job run on, and have it judged only then.

    `facts`       picks from a rank's trace the hashes that must be the same on its peers; `pairs` those for one peer
    `comparison`  holds them against the peers' on the noticeboard
    `symptoms`    finds what one rank's trace shows by itself, such as an error or a NaN; `memory` its leaks
    `lookout`     gathers those suspicions, and `turns` makes one judgement of all agents'
    `speaker`     carries that out, and tells the verdict

A suspicion decides nothing, so a false one costs only time. Until there is one, nothing here loads the diagnosis.
"""
