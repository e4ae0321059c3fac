"""What `slurm` runs on each node of a job: python -m allranks.peek JOB STEP SECONDS."""

import sys

from allranks.peek.slurm import answer

answer(sys.argv[1], sys.argv[2], float(sys.argv[3]))
