"""Do workloads as the survey orders them. This folder is copied to where a job runs, as a user's program."""

import socket


def serve(workloads):
    """A workload is a generator that takes a size. What comes before its `yield` is not timed."""
    with socket.socket(socket.AF_UNIX) as conductor:
        conductor.connect("conductor")
        link = conductor.makefile("rw")
        while order := link.readline().split():
            name, size = order
            steps = getattr(workloads, name)(int(size))
            next(steps)
            print("ready", file=link, flush=True)
            link.readline()
            next(steps, None)
            print("done", file=link, flush=True)
