"""The agent of a recorded rank: it stores the trace, and puts the verdict into the job's log."""
