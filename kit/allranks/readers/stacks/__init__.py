"""Read the stacks of a job that was started without us into a `Cell`, for `allranks peek`.

On each host, `discovery` finds the ranks and `watching` samples them, with `kernel` to tell whether they run and
`places` to say what they are in. `slurm` has that done on all nodes of a job. `numbering` gives the resulting
sightings their ranks, and `reader` makes the cell. Nothing is judged here: `diagnosis.sightings` does that.
"""
