"""Write the fixtures anew: `JAX_PLATFORMS=cpu .venv-compiled/bin/python -m tests.compiled.refresh`."""

from pathlib import Path

import jax

from tests.compiled import kernels, machines
from tests.compiled.corpus import CASES


def main():
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")  # file names without their folders
    cases = {name: CASES[name] for name in ("scanned_layers", "gathered_weights", "pipeline", "convolution")}
    cases["remote_copy"] = kernels.gpu_copy(1)
    texts = {f"h100_{name}": case.lower(machines.gpus()).compile().as_text() for name, case in cases.items()}
    texts["tpu_lowered_remote_copy"] = kernels.lowered_tpu_copy(1)
    for name, text in texts.items():
        Path(__file__).with_name("fixtures").joinpath(f"{name}.hlo").write_text(text)


if __name__ == "__main__":
    main()
