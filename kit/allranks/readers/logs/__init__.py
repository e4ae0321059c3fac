"""Read the logs that users already have into a `Cell`. Nothing is judged here: `diagnosis.logs` does that.

`reader` is the entry point. It takes plain text from `text`, in which the `formats` find MPI calls and failures.
`attempts` sets aside those from before a requeue, by the lines that `starts` has found. `events` turns the calls into
records, once `numbering` and `pairing` have said which belong together. `recorded_job` reads what our own agents wrote.
The stacks that formats find are kept in `dumps`, and `sightings` makes of them what `peek` would have seen.
`floods` holds back the pieces that are full of exceptions, of which few need to be read.
"""
