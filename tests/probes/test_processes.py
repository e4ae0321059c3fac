"""Backends that number their processes unlike jax.distributed, or span them without it, as a TPU slice does."""

import logging
from types import SimpleNamespace

import ipyparallel
import pytest

import allranks
from allranks.arrays import owners
from allranks.cluster.start.options import Options
from allranks.protocol.channel import LOOPBACK
from allranks.rank.probes.jax import processes
from allranks.rank.probes.jax.private import backends, distributed
from allranks.rank.probes.patching import Patches
from allranks.report import evidence_of
from tests.ranks import Ranks, eventually, free_address
from tests.recording.jobs import has_ended, launched, log_of, record, recorded

pytestmark = pytest.mark.slow

# Ranks 0, 1 and 2 become processes 1, 2 and 0. So `pair` is ranks 2 and 0.
SHUFFLE = """
import jax, numpy as np
from jax._src.distributed import global_state
rank = global_state.process_id
global_state.process_id = (rank + 1) % 3
devices = jax.devices()
global_state.process_id = rank
"""
TOTAL = """
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
def spread(devices):
    rows = NamedSharding(Mesh(devices, "x"), P("x"))
    return jax.make_array_from_callback((len(devices),), rows, lambda _: np.ones(1))
total, pair = jax.jit(lambda x: x.sum()), devices[:2]
float(total(spread(devices)))
"""
WITHOUT_INITIALIZE = """
import sys, jax, numpy as np
from jax._src.distributed import global_state as state
from jaxlib import _jax
address, rank = sys.argv[1], int(sys.argv[2])
service = _jax.get_distributed_runtime_service(address, 2) if rank == 0 else None
client = _jax.get_distributed_runtime_client(address, rank)
client.connect()
state.client, state.process_id, state.num_processes = client, rank, 2
devices = jax.devices()
state.client, state.process_id, state.num_processes = None, 0, 1
"""


def groups(report):
    return {group.ranks for group in evidence_of(report)[0].tables.groups.values()}


def test_record_names_the_ranks_of_a_sub_mesh(tmp_path):
    with recorded(tmp_path, SHUFFLE + TOTAL + "if rank != 1: float(total(spread(pair)))", 3) as jobs:
        assert [job.wait(100) for job in jobs] == [0] * 3
        eventually(lambda: has_ended(tmp_path))
    report = allranks.load(tmp_path / "trace")
    assert (report.cause, groups(report)) == ("none", {"0-2", "0,2"}), str(report)


def test_a_notebook_names_the_ranks_of_a_sub_mesh_on_engines_whose_backend_is_up(tmp_path):
    cluster = ipyparallel.Cluster(
        n=3, profile_dir=str(tmp_path), controller_args=["--ping=200", "--usethreads"], log_level=logging.ERROR
    )
    cluster.config.LocalProcessLauncher.stop_seconds_until_kill = 1
    address = free_address()
    initialize = f"""
import jax
from allranks.rank.probes.jax.private import distributed
from allranks.rank.probes.patching import Patches
distributed.bind_gloo(Patches(), {LOOPBACK!r})
jax.distributed.initialize(
    {address!r}, 3, engine, [0], cluster_detection_method="deactivate", coordinator_bind_address={address!r}
)"""
    with cluster as client:
        client[:].scatter("engine", range(3), flatten=True, block=True)
        client[:].execute(initialize + SHUFFLE, block=True)
        ranks = Ranks(Options(attach=str(tmp_path)))
        try:
            assert "0,2" in groups(ranks.healthy(TOTAL + "if rank != 1: float(total(spread(pair)))"))
            report = ranks.run("if rank == 2: float(total(spread(pair)))")
            assert (report.cause, report.culprits) == ("absent", [2]), str(report)
            nan = "root = jax.jit(lambda x: jax.numpy.sqrt(x * np.array([1, -1])).sum())\n"
            report = ranks.run(nan + "if rank != 1: root(spread(pair))", nans=True)
            assert (report.cause, report.culprits) == ("nan", [0]), str(report)
        finally:
            ranks.session.stop()


def test_a_backend_that_spans_processes_without_initialize_gets_a_warning_and_no_finding(tmp_path):
    (tmp_path / "job.py").write_text(WITHOUT_INITIALIZE + TOTAL + "client.shutdown()")
    address = free_address()
    with launched(tmp_path, [[*record(), address, rank] for rank in "01"]) as jobs:
        assert [job.wait(100) for job in jobs] == [0, 0]
        eventually(lambda: has_ended(tmp_path))
    assert log_of(tmp_path).count("backend spans 2 processes") == 2
    reports = [allranks.load(run) for run in (tmp_path / "trace").iterdir()]
    assert [report.cause for report in reports] == ["none", "none"]
    assert all("NOT compared" in report.notes[0] and "no divergence" not in report.summary for report in reports)


@pytest.mark.parametrize(
    ("platform", "told", "indices", "ranks", "is_doubtful"),
    [
        ("tpu", {1: 2, 2: 3, 3: 1}, [3, 0, 1], [1, 0, 2], False),
        ("tpu", {1: 2, 2: 3}, [0, 3], [0, 1], False),
        ("tpu", {1: 2}, [0, 1, 2, 3], [0, 2, 1, 3], False),
        ("tpu", {}, [0, 1], [0, 1], True),
        ("gpu", {}, [0, 1], [0, 1], False),
    ],
)
def test_ranks_that_are_late_are_not_waited_for(monkeypatch, platform, told, indices, ranks, is_doubtful):
    keys = [(f"folder/{index}", str(rank)) for index, rank in told.items()]
    client = SimpleNamespace(key_value_set=lambda *_, **__: None, key_value_dir_get=lambda folder: keys)
    devices = [SimpleNamespace(platform=platform, process_index=index) for index in range(4)]
    backend = SimpleNamespace(platform=platform, devices=lambda: devices, process_index=lambda: 0)
    monkeypatch.setattr(distributed, "client", lambda: client)
    monkeypatch.setattr(distributed, "process", lambda: (0, 4))
    monkeypatch.setattr(backends, "for_each_backend", lambda patches, action: action(backend))
    notes, patches = [], Patches()
    identity, status = SimpleNamespace(rank=0, size=4), SimpleNamespace(muted=False)
    processes.install(patches, SimpleNamespace(identity=identity, status=status, note=notes.append))
    found = owners.ranks_of(devices[index] for index in indices)
    patches.undo()
    assert (found, bool(notes)) == (ranks, is_doubtful)
