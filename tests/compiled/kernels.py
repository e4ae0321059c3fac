"""Pallas kernels that copy each device's shard to the device `by` places on, along "model". With 0 it stays local."""

import jax
from jax import lax
from jax.experimental import pallas
from jax.experimental.pallas import mosaic_gpu, tpu
from jax.sharding import AbstractDevice, AbstractMesh

from tests.compiled.corpus import BOTH, manual


def _peer(by):
    return {"model": lax.rem(lax.axis_index("model") + by, 4)}


def gpu_copy(by):
    def kernel(source, target, arrived):
        if by:
            mosaic_gpu.remote_ref(target, _peer(by))[...] = source[...]
            pallas.semaphore_signal(arrived, device_id=_peer(by))
            pallas.semaphore_wait(arrived)
        else:
            target[...] = source[...]

    def rotate(x):
        result, scratch = jax.ShapeDtypeStruct(x.shape, x.dtype), [mosaic_gpu.SemaphoreType.REGULAR]
        return mosaic_gpu.kernel(kernel, out_type=result, scratch_types=scratch)(x)

    return manual(rotate)


def tpu_copy(by):
    def kernel(source, target, sent, received):
        if by:
            copy = tpu.make_async_remote_copy(source, target, sent, received, device_id=_peer(by))
        else:
            copy = tpu.make_async_copy(source, target, received)
        copy.start()
        copy.wait()

    def rotate(x):
        result, anywhere = jax.ShapeDtypeStruct(x.shape, x.dtype), pallas.BlockSpec(memory_space=pallas.ANY)
        options = {"in_specs": [anywhere], "out_specs": anywhere, "scratch_shapes": [tpu.SemaphoreType.DMA] * 2}
        return pallas.pallas_call(kernel, result, **options)(x)

    return manual(rotate)


def lowered_tpu_copy(by):
    """The HLO that the TPU compiler would be given. It needs no libtpu."""
    mesh = AbstractMesh((2, 4), BOTH, abstract_device=AbstractDevice("TPU v5e", 1, "tpu"))
    return tpu_copy(by).lower(mesh, lowering_platforms=("tpu",)).as_text("hlo", debug_info=True)
