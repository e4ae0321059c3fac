"""Programs for a mesh of 2 x 4 devices, each with the collectives that its shardings call for.

The expectations follow from the programs. If a new compiler disagrees, read its HLO before changing one.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from allranks.diagnosis.traffic.tally import repeats
from allranks.rank.probes.hlo.collectives import collectives_in
from allranks.trace.shapes import bytes_of

BOTH = ("data", "model")
# Which devices meet along some axes, and so which ranks. Device d has the coordinates divmod(d, 4), and rank d // 2.
ALONG = {
    ("data",): ({(0, 4), (1, 5), (2, 6), (3, 7)}, "0,2 | 1,3"),
    ("model",): ({(0, 1, 2, 3), (4, 5, 6, 7)}, "0-1 | 2-3"),
    BOTH: ({(0, 1, 2, 3, 4, 5, 6, 7)}, "0-3"),
}
NEXT_STAGE = {(0, 1), (1, 2), (2, 3), (4, 5), (5, 6), (6, 7)}, "0 | 0-1 | 1 | 2 | 2-3 | 3"


class Expected(NamedTuple):
    kind: str
    dimensions: tuple[int, ...]  # of its float32 result, on one device
    axes: tuple[str, ...]
    code: str  # a part of its source line
    calls: int = 1
    reduction: str = ""
    pairs: tuple | None = None

    @property
    def shape(self):
        return f"f32[{','.join(map(str, self.dimensions))}]"

    @property
    def bytes(self):
        return 4 * math.prod(self.dimensions)

    @property
    def devices(self):
        return (self.pairs or ALONG[self.axes])[0]

    @property
    def ranks(self):
        return (self.pairs or ALONG[self.axes])[1]


class Case(NamedTuple):
    function: Callable
    arguments: list[tuple[tuple[int, ...], P]]
    result: P
    expected: list[Expected]
    is_manual: bool = False  # under shard_map, which leaves the compiler no choice of collectives

    def lower(self, mesh, **options):
        function, specs = self.function, tuple(spec for _, spec in self.arguments)
        if self.is_manual:
            function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=self.result, check_vma=False)
        arrays = [
            jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, spec))
            for shape, spec in self.arguments
        ]
        return jax.jit(function, out_shardings=NamedSharding(mesh, self.result)).trace(*arrays).lower(**options)


def paired(case, text, collectives, platform="gpu"):
    """Each expectation with its collective, once all that the text alone tells has been checked."""
    found = list(zip(collectives, collectives_in(text, 8), strict=True))
    # The order of collectives that do not depend on each other is the compiler's choice.
    found.sort(key=lambda pair: (pair[0].kind, pair[0].groups))
    due = sorted(case.expected, key=lambda each: (each.kind, each.ranks))
    assert [each.kind for each, _ in found] == [each.kind for each in due]
    for expected, (each, instruction) in zip(due, found):
        assert (each.reduction, each.groups) == (expected.reduction, expected.ranks)
        assert set(instruction.groups) == expected.devices
        assert repeats(each.context).times == expected.calls
        # XLA reshapes the data of an all-to-all, and on TPUs that of any collective.
        is_reshaped = each.kind == "all-to-all" or platform == "tpu"
        assert bytes_of(each.shape) == expected.bytes if is_reshaped else each.shape == expected.shape
    return [(expected, each) for expected, (each, _) in zip(due, found)]


def manual(function, *expected):
    """Each device holds 8 x 128 elements."""
    return Case(function, [((64, 128), P(BOTH))], P(BOTH), list(expected), is_manual=True)


def data_parallel(weights, batch):
    def loss(weights):
        hidden = batch @ weights
        return jnp.tanh(hidden).sum()

    return weights - jax.grad(loss)(weights)


def tensor_parallel(x, up, down):
    hidden = jax.nn.relu(x @ up)
    return hidden @ down


def fsdp(shard, batch):
    def loss(shard):
        weights = lax.all_gather(shard, "model", tiled=True)
        return jnp.tanh(batch @ weights).sum()

    return shard - lax.psum(jax.grad(loss)(shard), "data")


def gathered_weights(weights, batch):
    return batch @ weights


def scanned_layers(layers, batch):
    def layer(x, weights):
        return jnp.tanh(x @ weights), None

    def loss(layers):
        output = lax.scan(layer, batch, layers)[0]
        return (output**2).sum()

    value, gradients = jax.value_and_grad(loss)(layers)
    return layers - gradients / value


def pipeline(x):
    def tick(activation, _):
        return lax.ppermute(jnp.tanh(activation), "model", [(0, 1), (1, 2), (2, 3)]), None

    return lax.scan(tick, x, length=7)[0]


def nested_scans(x):
    def inner(x, _):
        return jnp.sin(lax.pmax(x, "data")), None

    def outer(x, _):
        x = lax.scan(inner, x, length=5)[0]
        return jnp.cos(lax.psum(x, "model")), None

    return lax.scan(outer, x, length=3)[0]


def centred_in_a_scan(x):
    def centre(x, _):
        return jnp.tanh(x - x.sum()), None

    return lax.scan(centre, x, length=6)[0]


def experts(tokens):
    routed = lax.all_to_all(tokens, "model", 0, 0, tiled=True)
    return lax.all_to_all(jnp.tanh(routed), "data", 0, 0, tiled=True)


def resharded(x):
    return jnp.tanh(x)


def in_a_branch(x):
    return lax.cond(x[0, 0] > 0, lambda: lax.pmin(x, BOTH), lambda: x)


def convolution(images, kernel):
    features = lax.conv(images, kernel, (1, 1), "SAME")
    return features.max()


def factorisation(matrices):
    factors = jnp.linalg.cholesky(matrices)
    return factors.sum()


CASES = {
    # The gradient of the weights is a sum over the batch.
    "data_parallel": Case(
        data_parallel,
        [((128, 256), P()), ((64, 128), P("data"))],
        P(),
        [Expected("all-reduce", (128, 256), ("data",), "batch @ weights", reduction="sum")],
    ),
    # The second product contracts the sharded dimension, for this device's half of the batch.
    "tensor_parallel": Case(
        tensor_parallel,
        [((64, 128), P("data")), ((128, 512), P(None, "model")), ((512, 128), P("model"))],
        P("data"),
        [Expected("all-reduce", (32, 128), ("model",), "hidden @ down", reduction="sum")],
    ),
    # The transpose of a gather is a reduce-scatter, on the same line.
    "fsdp": Case(
        fsdp,
        [((128, 256), P("model")), ((64, 128), P(BOTH))],
        P("model"),
        [
            Expected("all-gather", (128, 256), ("model",), "lax.all_gather"),
            Expected("reduce-scatter", (32, 256), ("model",), "lax.all_gather", reduction="sum"),
            Expected("all-reduce", (32, 256), ("data",), "lax.psum", reduction="sum"),
        ],
        is_manual=True,
    ),
    # The batch and the result are sharded by rows, so each device needs all of the weights.
    "gathered_weights": Case(
        gathered_weights,
        [((512, 1024), P(BOTH)), ((8192, 512), P(BOTH))],
        P(BOTH),
        [Expected("all-gather", (512, 1024), BOTH, "batch @ weights")],
    ),
    # FSDP as the compiler does it. Each layer is gathered where the scan takes it, on the way forward and back.
    "scanned_layers": Case(
        scanned_layers,
        [((4, 512, 512), P(None, BOTH)), ((8192, 512), P(BOTH))],
        P(None, BOTH),
        [
            Expected("all-gather", (512, 512), BOTH, "lax.scan", 4),
            Expected("all-gather", (512, 512), BOTH, "lax.scan", 4),
            Expected("reduce-scatter", (64, 512), BOTH, "x @ weights", 4, "sum"),
            Expected("all-reduce", (), BOTH, "(output**2).sum()", reduction="sum"),
        ],
    ),
    "pipeline": manual(pipeline, Expected("collective-permute", (8, 128), ("model",), "ppermute", 7, pairs=NEXT_STAGE)),
    "nested_scans": manual(
        nested_scans,
        Expected("all-reduce", (8, 128), ("data",), "lax.pmax", 15, "max"),
        Expected("all-reduce", (8, 128), ("model",), "lax.psum", 3, "sum"),
    ),
    "centred_in_a_scan": Case(
        centred_in_a_scan, [((64, 128), P(*BOTH))], P(*BOTH), [Expected("all-reduce", (), BOTH, "x.sum()", 6, "sum")]
    ),
    "experts": manual(
        experts,
        Expected("all-to-all", (8, 128), ("model",), "routed ="),
        Expected("all-to-all", (8, 128), ("data",), "jnp.tanh(routed)"),
    ),
    # From shards of rows to shards of columns.
    "resharded": Case(
        resharded, [((64, 128), P("model"))], P(None, "model"), [Expected("all-to-all", (64, 32), ("model",), "tanh")]
    ),
    "in_a_branch": manual(in_a_branch, Expected("all-reduce", (8, 128), BOTH, "lax.pmin", reduction="min")),
    # These two call cuDNN and cuSOLVER, of which there is nothing to say.
    "convolution": Case(
        convolution,
        [((8, 8, 16, 16), P("data")), ((8, 8, 3, 3), P())],
        P(),
        [Expected("all-reduce", (), ("data",), "features.max()", reduction="max")],
    ),
    "factorisation": Case(
        factorisation,
        [((8, 64, 64), P("model"))],
        P(),
        [Expected("all-reduce", (), ("model",), "factors.sum()", reduction="sum")],
    ),
}
