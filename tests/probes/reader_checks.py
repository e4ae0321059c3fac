"""Reading the inputs of a launch. test_with_jax.py runs these."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from allranks.rank.probes.jax.values import reader
from allranks.rank.probes.jax.values.tiny_inputs import fetch
from allranks.trace.entries.values import DigestRole


def test_unready_inputs_are_copied_only_while_earlier_copies_leave_room(monkeypatch):
    inputs = {index: jnp.full(2000, index, "f") for index in range(3)}
    monkeypatch.setattr(reader, "_MOST_COPIED_BYTES", 2 * inputs[0].nbytes)
    monkeypatch.setattr(type(inputs[0]), "is_ready", lambda _: False)
    on_budget = mock.Mock()
    digests = reader.DigestReader(on_budget)

    def copies():
        later = []
        digests.read_all(inputs, dict.fromkeys(inputs, DigestRole.INPUT), later)
        return later

    first = copies()
    assert [shard.index for shard in first] == [0, 1]
    assert on_budget.call_count == 1
    assert copies() == []
    del first[0]
    assert len(copies()) == 1


def test_tiny_inputs_are_read_in_spite_of_a_transfer_guard():
    arrays = {index: jnp.ones(3, dtype) for index, dtype in enumerate([jnp.float32, jnp.bfloat16, jnp.int4])}
    with jax.transfer_guard("disallow_explicit"):
        snapshots = fetch(arrays, from_cpu=True)
    assert [data.astype(np.float32).tolist() for _, data in snapshots] == [[1, 1, 1]] * 3
