"""Kinds of JAX's primitives, and our own names for the other values inside a program."""

from __future__ import annotations

CONSTANT = "a constant of the function"
LOOP_STATE = "the state of a loop"
LOOP_SLICE = "a slice of a scan's input"
RESULT = "the result"
OF_OUR_OWN = frozenset({CONSTANT, LOOP_STATE, LOOP_SLICE, RESULT})
WITH_BODY = frozenset({"scan", "while", "cond", "shard_map"})

_SUMS_OVER_DEVICES = frozenset({"psum", "psum2", "psum_invariant", "unreduced_psum", "reduce_scatter"})
COLLECTIVES = _SUMS_OVER_DEVICES | {
    "all_gather", "all_gather_invariant", "all_to_all", "pmax", "pmin", "ppermute", "ragged_all_to_all",
}  # fmt: skip

# Their terms may be added in another order on other devices.
SUMS = _SUMS_OVER_DEVICES | {
    "cholesky", "conv_general_dilated", "cumlogsumexp", "cumprod", "cumsum", "custom_linear_solve",
    "custom_partitioning", "dot_general", "eig", "eigh", "ffi_call", "fft", "lu", "pallas_call", "qr",
    "ragged_dot_general", "reduce_prod", "reduce_sum", "reduce_window_sum", "scatter-add", "svd", "triangular_solve",
    "tridiagonal_solve",
}  # fmt: skip

# They leave the numbers as they are, so their operand stands for their result.
CHANGES_OF_TYPE = frozenset({
    "broadcast_in_dim", "convert_element_type", "copy", "copy_p", "mesh_cast", "name", "pbroadcast", "pcast", "pvary",
    "random_unwrap", "random_wrap", "squeeze", "stop_gradient",
})  # fmt: skip

# They only move numbers about.
MOVES = frozenset({
    "all_to_all", "concatenate", "dynamic_slice", "pad", "ppermute", "reshape", "rev", "slice", "split", "transpose",
})  # fmt: skip

# The values of their whole numbers decide which elements they take.
INDEXING = frozenset({
    "dynamic_slice", "dynamic_update_slice", "gather", "scatter", "scatter-add", "scatter-max", "scatter-min",
    "scatter-mul", "scatter-sub",
})  # fmt: skip

# The least change of an operand can change their result by much.
THRESHOLDS = frozenset({
    "argmax", "argmin", "ceil", "eq", "floor", "ge", "gt", "le", "le_to", "lt", "lt_to", "ne", "rem", "round", "sign",
    "sort", "top_k",
})  # fmt: skip
