"""The ranks sum their metrics in the order of a set."""

import sys

import jax
import numpy as np


def main(corrected):
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("data",)), jax.P("data"))
    names = {"loss", "accuracy"}
    metrics = {name: jax.make_array_from_process_local_data(rows, np.full(1, len(name), "f4")) for name in names}
    for name in sorted(names) if corrected else names:
        print(name, float(metrics[name].sum()))


if __name__ == "__main__":
    main(corrected=sys.argv[1:] == ["corrected"])
