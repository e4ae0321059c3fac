"""Devices that are not there, for which JAX can compile, and what ranks would record of the programs."""

import functools
import re
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

from allranks.diagnosis.verdict import diagnose
from allranks.rank.probes.jax import programs
from allranks.rank.probes.jax.private.executables import Executable
from allranks.rank.probes.recorder import Recorder
from allranks.report import Report
from allranks.trace.records import Flag
from tests.made_up import Job

AXES = ("data", "model")
# Each rank has two devices, so "model" joins ranks 0-1 and 2-3, and "data" joins ranks 0,2 and 1,3.
RANKS = (0, 0, 1, 1, 2, 2, 3, 3)

_H100 = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }  runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 }  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  device_memory_size: 84929347584  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
}
"""


@functools.cache
def gpus():
    """Eight H100s on two hosts."""
    jax.devices()  # registers the plug-in
    topology = topologies.get_topology_desc(platform="cuda", target_config=_H100, topology="1x2x4")
    return Mesh(np.array(topology.devices).reshape(2, 4), AXES)


@functools.cache
def tpus(slices=1):
    """Eight v5e chips, in one slice or in one for each index of "data"."""
    name = {1: "v5e:2x4", 2: "v5e:2x2"}[slices]
    topology = topologies.get_topology_desc(platform="tpu", topology_name=name, num_slices=slices)
    return Mesh(np.array(topology.devices).reshape(2, 4), AXES)


def recorded(owner, platform, rank=0, **overrides):
    """What a rank records of a program at its first launch: the `Program` and its `Operation`, or two Nones."""
    client = SimpleNamespace(process_index=lambda: rank)
    devices = [
        SimpleNamespace(id=index, process_index=owner, platform=platform, client=client)
        for index, owner in enumerate(RANKS)
    ]
    view = type("OnAbsentDevices", (Executable,), {"devices": lambda self: devices, **overrides})
    recorder = Recorder()
    with mock.patch.object(recorder, "operation", wraps=recorder.operation) as written:
        program = programs.describe(view(owner, 0), recorder)
    return program, written.call_args.args[0] if program else None


def of_compiled(compiled, platform, rank=0, **overrides):
    loaded = compiled._executable
    owner = SimpleNamespace(
        xla_executable=loaded.xla_executable,
        kept_var_idx=set(),
        ordered_effects=[],
        in_handler=SimpleNamespace(in_shardings=loaded._in_shardings),
        out_handler=SimpleNamespace(out_shardings=loaded._out_shardings, out_avals=loaded.out_avals),
    )
    return recorded(owner, platform, rank, **overrides)


def of_text(text, platform, rank=0):
    """Without shardings. Like XLA's canonical form, its instructions lack metadata and the code of kernels."""
    lines = [re.split(", metadata=|, backend_config=", row)[0] for row in text.splitlines() if " = " in row]
    owner = SimpleNamespace(xla_executable=None, kept_var_idx=set(), ordered_effects=[])
    overrides = {"name": "step", "text": lambda self: text, "canonical_lines": lambda self: lines}
    overrides |= {"results": lambda self: [], "argument_shardings": lambda self: []}
    return recorded(owner, platform, rank, **overrides)


def report_of(launched):
    """Of a cell in which each rank launches one program. `launched(rank)` gives what that rank records."""
    job = Job(len(set(RANKS)))
    for rank in job.all:
        program, operation = launched(rank)
        job.add([rank], program.kind, operation, flags=Flag.LAUNCH, signature=program.signature, members=program.ranks)
    cell = job.end().cell()
    return Report(cell, diagnose(cell))
