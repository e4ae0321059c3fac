"""Compiled programs and their HLO."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from allranks.rank.probes.jax.private.imports import jaxlib_hlo


class BytesNeeded(NamedTuple):
    """By a launch, on one device."""

    arguments: int
    donated: int  # of those, that the results reuse
    on_top: int  # of the arguments


class Executable(NamedTuple):
    """A view of one compiled program. Do not keep it: it keeps the program alive."""

    owner: Any  # lives as long as the program, and takes weak references
    key: int

    @property
    def name(self) -> str:
        return str(self._module().name).removeprefix("jit_").removeprefix("pmap_")

    @property
    def has_ordered_effects(self) -> bool:
        return bool(self.owner.ordered_effects)

    @property
    def input_count(self) -> int:
        """How many arguments the program uses."""
        return len(self.owner.kept_var_idx)

    @property
    def fingerprint(self) -> bytes:
        return bytes(self.owner.xla_executable.fingerprint or b"")

    def bytes_needed(self) -> BytesNeeded:
        stats = self.owner.xla_executable.get_compiled_memory_stats()
        new_results = stats.output_size_in_bytes - stats.alias_size_in_bytes
        on_top = stats.temp_size_in_bytes + new_results
        return BytesNeeded(stats.argument_size_in_bytes, stats.alias_size_in_bytes, on_top)

    def devices(self) -> list[Any]:
        """In the order of the program's device assignment."""
        owner = self.owner
        if owner.name == "parallel computation":  # pmap before 0.10, whose shardings name local devices only
            local = owner.xla_executable.local_devices()
            every = sorted(local[0].client.devices(), key=lambda device: device.process_index)
            if every[-1].process_index:
                return every
            return list(local)
        shardings = [*owner.in_handler.in_shardings, *owner.out_handler.out_shardings]
        if shardings:
            return list(shardings[0]._device_assignment)
        return list(owner.xla_executable.local_devices())

    def argument_shardings(self) -> list[Any]:
        return list(self.owner.in_handler.in_shardings)

    def results(self) -> list[tuple[Any, Any]]:
        """The sharding and the abstract value of each."""
        return list(zip(self.owner.out_handler.out_shardings, self.owner.out_handler.out_avals))

    def text(self) -> str:
        return str(self._module().to_string())

    def asks_for_its_device(self) -> bool:
        """Whether each device learns its own number, as through `lax.axis_index`."""
        text = self.text()
        return " partition-id()" in text or " replica-id()" in text

    def aliased_results(self, text: str) -> frozenset[int]:
        """The positions of the results that reuse the buffer of a donated argument. `text` is the program's."""
        header = text.partition("\n")[0]
        tokens = len(self.owner.ordered_effects)  # XLA's results begin with these
        positions = re.findall(r"\{(\d*)\}: \(\d+,", header)  # empty for an only result
        return frozenset(int(position or 0) - tokens for position in positions)

    def canonical_lines(self) -> list[str]:
        return canonical_lines(self._module())

    def kept(self, arguments: Sequence[Any]) -> list[Any]:
        """The arguments that the program uses."""
        kept = self.owner.kept_var_idx
        return [argument for index, argument in enumerate(arguments) if index in kept]

    def replace(self, compiled: Any) -> None:
        """Launch another compilation of the same program from now on. Only Python dispatch takes notice."""
        self.owner.xla_executable = compiled

    def _module(self) -> Any:
        return self.owner.xla_executable.hlo_modules()[0]


def canonical_lines(hlo_module: Any) -> list[str]:
    """The instructions without names and source locations. XLA's own fingerprints leave out constants."""
    options = jaxlib_hlo().HloPrintOptions.canonical()
    options.print_large_constants = True
    return str(hlo_module.to_string(options)).splitlines()[1:]


def parse_hlo(serialized: bytes) -> str:
    options = jaxlib_hlo().HloPrintOptions()
    options.print_large_constants = True
    return str(jaxlib_hlo().HloModule.from_serialized_hlo_module_proto(serialized).to_string(options))


def serialize_hlo(text: str) -> bytes:
    return bytes(jaxlib_hlo().hlo_module_from_text(text).as_serialized_hlo_module_proto())
