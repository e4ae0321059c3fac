"""Run each program of `STARTING` in a JAX that has not started, and print what the table makes of its errors."""

import json
import sys

import jax
import jax.extend

from allranks.diagnosis.causes.error import known_error
from allranks.rank.probes.execution import execute, outcome
from allranks.rank.probes.frames import register_source
from tests.known_errors.programs import STARTING
from tests.ranks import free_address


def initialize(**changes):
    address = free_address()
    arguments = {"coordinator_address": address, "num_processes": 1, "process_id": 0} | changes
    jax.distributed.initialize(**arguments, coordinator_bind_address=address, cluster_detection_method="deactivate")


def result_of(source):
    register_source("job.py", source)
    code = compile(source, "job.py", "exec")
    error = outcome(1, execute(lambda: exec(code, {"jax": jax, "initialize": initialize}))).error
    jax.clear_caches()
    jax.extend.backend.clear_backends()
    jax.distributed.shutdown()
    if error is None:
        return "no error"
    known = known_error(error)
    return known.name if known else error.traceback


if __name__ == "__main__":
    with open(sys.argv[1], "w") as results:
        json.dump([[result_of(each.wrong), result_of(each.right)] for each in STARTING], results)
