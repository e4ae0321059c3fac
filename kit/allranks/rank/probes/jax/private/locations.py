"""What goes into the source locations and fingerprints of compiled programs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from allranks.rank.probes.jax.private.imports import jax_module
from allranks.rank.probes.patching import Patches


def hide_from_source_locations(folder: str) -> None:
    """Keep our own frames out of compiled programs and of JAX's tracebacks."""
    jax_module("source_info_util").register_exclusion(folder)


@contextmanager
def separate_caches() -> Iterator[None]:
    """What is compiled meanwhile has no source lines, and no other code finds it in JAX's caches.

    Otherwise a rank that the user has inspected would go on with programs that do not pair with its peers'.
    """
    part_of_every_cache_key = jax_module("xla_metadata").set_xla_metadata(allranks="looking")
    with part_of_every_cache_key, jax_module("config").traceback_in_locations_limit(0):
        yield


def salt_fingerprints(patches: Patches, salt: str) -> None:
    """Change the fingerprint of every later program.

    Where gloo pairs by fingerprint, it also pairs by the number of launches with that fingerprint. That count outlives
    the backend, so a launch that only some ranks made would keep them out of step for good.
    """

    def compile_salted(backend: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        ir, attributes, name = jax_module("lib.mlir").ir, module.operation.attributes, "mhlo.frontend_attributes"
        with module.context:
            given = {each.name: each.attr for each in attributes.get(name) or ()}
            attributes[name] = ir.DictAttr.get({"allranks_salt": ir.StringAttr.get(salt), **given})
        return original(backend, module, *args, **kwargs)

    original = patches.wrap(jax_module("compiler"), "compile_or_get_cached", compile_salted)
