"""Programs of our own, which go straight to XLA so that JAX does not see them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from allranks.arrays.private import jax_module


@functools.cache
def tensor_type(shape: tuple[int, ...], dtype: Any) -> str:
    """As MLIR spells it, such as `tensor<2xf32>`."""
    mlir = jax_module("interpreters.mlir")
    with mlir.make_ir_context(), mlir.ir.Location.unknown():
        return str(mlir.ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(dtype)))


def load_unseen(text: str, device: Any) -> Any:
    """XLA's executable for a program of one device. JAX's caches, logs and compilation events know nothing of it."""
    import numpy as np

    xla = jax_module("lib").xla_client
    options = xla.CompileOptions()
    options.device_assignment = xla.DeviceAssignment.create(np.array([[device.id]]))
    options.env_option_overrides = [("xla_gpu_shard_autotuning", False)]  # other ranks may never compile it
    return device.client.compile_and_load(text, xla.DeviceList((device,)), options)


def compile_unseen(text: str, device: Any) -> Callable[[Sequence[Any]], Any]:
    """Like `load_unseen` for a program with one result, but gives a function from its arguments to that."""
    executable = load_unseen(text, device)
    return lambda arrays: executable.execute_sharded(arrays).disassemble_into_single_device_arrays()[0][0]


def compile_unseen_with_results(text: str, device: Any) -> Callable[[Sequence[Any]], list[Any]]:
    """The same for a program with any number of results."""
    executable = load_unseen(text, device)

    def launch(arrays: Sequence[Any]) -> list[Any]:
        return [result for [result] in executable.execute_sharded(arrays).disassemble_into_single_device_arrays()]

    return launch


_ALL_REDUCE = """
module @allranks_first_contact {
  func.func @main() -> tensor<ui32> {
    %id = stablehlo.replica_id : tensor<ui32>
    %sum = "stablehlo.all_reduce"(%id) ({
      ^bb0(%a: tensor<ui32>, %b: tensor<ui32>):
        %c = stablehlo.add %a, %b : tensor<ui32>
        stablehlo.return %c : tensor<ui32>
    }) {replica_groups = dense<> : tensor<0x0xi64>} : (tensor<ui32>) -> tensor<ui32>
    return %sum : tensor<ui32>
  }
}
"""


def all_reduce_unseen(devices: Sequence[Any]) -> None:
    """Have these devices meet. That leaves no record, and works under any options and while a function is traced."""
    import numpy as np

    xla = jax_module("lib").xla_client
    options = xla.CompileOptions()
    options.num_replicas = len(devices)
    options.device_assignment = xla.DeviceAssignment.create(np.array([[device.id] for device in devices]))
    executable = devices[0].client.compile_and_load(_ALL_REDUCE, xla.DeviceList(tuple(devices)), options)
    for shard in executable.execute_sharded([]).disassemble_into_single_device_arrays()[0]:
        shard.block_until_ready()
