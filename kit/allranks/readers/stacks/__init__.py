"""`allranks peek`: a verdict from the stacks of a job that was started without us. See docs/clusters.md.

`command` is the entry point. On each host, `discovery` finds the ranks and `watching` samples them, with `motion` to
tell whether they move and `places` to say what they are in. `slurm` has that done on all nodes of a job. The resulting
`sightings` get their ranks from `numbering`, and are judged in `verdict`.
"""
