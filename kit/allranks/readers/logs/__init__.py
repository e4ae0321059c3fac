"""Read the logs that users already have into the same `Cell` as a trace. See docs/logs.md.

`reader` is the entry point. It takes plain text from `text`, in which the `formats` find MPI calls and failures.
`attempts` sets aside those from before a requeue, by the lines that `starts` has found.
`job` turns the calls into records, with the help of `numbering`, `pairing` and `events`. `precedence` tells the
failure that came first from its echoes, and `first_cause` finds its culprits.
"""
