# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": ["keras"], "plain": "differs", "cause": ["differs"], "culprits": []}
# ruff: noqa: E501
"""Keras with DataParallel. Each host takes its own inputs, but the targets of the first host's rows."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np

keras.utils.set_random_seed(51)
keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
BATCH, STEPS = 16, 6


class Spectra(keras.utils.PyDataset):
    """This host's share of each batch."""

    def __init__(self):
        super().__init__()
        rng = np.random.default_rng(51)
        self.x = rng.normal(size=(STEPS, BATCH, 10)).astype("float32")
        self.y = (self.x[..., :3].sum(axis=-1, keepdims=True) ** 2 / 3).astype("float32")

    def __len__(self):
        return STEPS

    def __getitem__(self, step):
        share = BATCH // jax.process_count()
        mine = slice(jax.process_index() * share, (jax.process_index() + 1) * share)
        return self.x[step, mine], self.y[step, :share]  # HERE


def relative_error(y_true, y_pred):
    scale = keras.ops.sum(y_true) / BATCH
    return keras.ops.square(y_pred - y_true)[:, 0] / (1 + scale)


model = keras.Sequential(
    [
        keras.Input((10,)),
        keras.layers.Dense(32, use_bias=False),
        keras.layers.BatchNormalization(),
        keras.layers.Activation("gelu"),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(1),
    ]
)
model.compile(keras.optimizers.Adam(1e-2, global_clipnorm=1.0), relative_error)
history = model.fit(Spectra(), epochs=2, shuffle=False, verbose=0)  # HERE
print("answer", history.history["loss"][-1])
