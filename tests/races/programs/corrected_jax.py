"""The corrected twins of the races under JAX, in one script."""

import file_jax
import set_order

file_jax.main(corrected=True)
set_order.main(corrected=True)
