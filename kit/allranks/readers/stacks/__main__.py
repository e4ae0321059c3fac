"""What `slurm` runs on each node of a job: python -m allranks.readers.stacks JOB STEP SECONDS."""

import sys

from allranks.readers.stacks.slurm import answer

answer(sys.argv[1], sys.argv[2], float(sys.argv[3]))
