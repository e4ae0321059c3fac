"""A stand-in for XLA's GPU compiler on CPU ranks: it makes each compilation of several processes do XLA's exchange.

As there, a process stores its share under the program's fingerprint, and waits in the coordination service's own
client for all other shares. Keys stay for good, a hit in the persistent cache sets none, and no trace sees the wait.
"""

import hashlib
import inspect
import os
import re

import jax
from jax._src import distributed
from jaxlib import _jax

from allranks.rank.probes.jax.private import compiler

DAY_MS = 24 * 3600 * 1000
compiled = []  # for each program of several processes: its name, whether with the exchange, and the executable


def has_something_to_tune(text):
    return re.search(r"stablehlo\.(reduce|dot_general|multiply|all_reduce)", text)


def exchange(text, processes):
    client = distributed.global_state.client
    key = f"autotune_results_{hashlib.sha256(text.encode()).hexdigest()}_"
    client.key_value_set(f"{key}{jax.process_index()}", "tuned", allow_overwrite=True)
    for process in processes:
        inspect.unwrap(type(client).blocking_key_value_get)(client, f"{key}{process}", DAY_MS)


def install(tell_allranks=True):
    original = _jax.Client.compile_and_load

    def compile_and_load(client, module, executable_devices, compile_options, **options):
        processes = {device.process_index for device in executable_devices}
        if len(processes) == 1 or isinstance(module, str):
            return original(client, module, executable_devices, compile_options, **options)
        text = module.operation.get_asm(enable_debug_info=False)
        is_off = dict(compile_options.env_option_overrides).get("xla_gpu_shard_autotuning") is False
        is_off |= "--xla_gpu_autotune_level=0" in os.environ.get("XLA_FLAGS", "")
        if has_something_to_tune(text) and not is_off:
            exchange(text, processes)
        # Only GPUs know this option. On CPUs it would go into the fingerprint by which gloo pairs programs.
        compile_options.env_option_overrides = [
            pair for pair in compile_options.env_option_overrides if pair[0] != "xla_gpu_shard_autotuning"
        ]
        executable = original(client, module, executable_devices, compile_options, **options)
        compiled.append((re.match(r"module @(\w+)", text)[1], not is_off, executable))
        return executable

    _jax.Client.compile_and_load = compile_and_load
    if tell_allranks:
        compiler.GPU_PLATFORMS += ("cpu",)
