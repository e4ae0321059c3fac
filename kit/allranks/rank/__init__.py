"""What runs inside the user's process. `rank.Rank` is what every rank has, and `probes` write its trace.

    notebook         an ipyparallel engine, which runs cells
    pytest_session   a process that runs marked tests
    run              a process of `allranks run`
    record           a process of `allranks record`

`supervised` is what the first three share, and `script` what the last two do.
"""
