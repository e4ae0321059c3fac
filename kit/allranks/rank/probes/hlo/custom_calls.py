"""Which custom calls communicate, which do not, and of which that is unknown."""

from __future__ import annotations

import base64
import re

from allranks.rank.probes.hlo.syntax import HloLine

_TARGET = re.compile(r', custom_call_target="([^"]*)"')
# Pallas marks a kernel that reaches other devices. One that uses NVSHMEM has no mark, but names its functions.
_MARKS = {
    "tpu_custom_call": re.compile(r'"has_communication": ?true'),
    "mosaic_gpu_v2": re.compile(r"uses_xla_collective_metadata = true|xla_replica_ids = |\\00nvshmemx?_"),
}
# The beginnings of the targets that need no word.
_HARMLESS = (
    # XLA's use of libraries, and callbacks into Python
    "__cublas", "__cudnn", "__cub$", "__onednn", "__gpu$", "__triton", "__xla", "xla.", "xla_",
    # jaxlib's numerical kernels
    "lapack_", "blas_", "cpu_csr_", "tridiagonal_solve", "triton_kernel_call", "mgpu_event_",
    "cu_", "cublas", "cudnn", "cuhybrid_", "cusolver_", "cusparse_",
    "hip_", "hipblas", "hipdnn", "hiphybrid_", "hipsolver_", "hipsparse_",
    # JAX's hints to the compiler
    "annotate_device_placement", "control_dep", "dce_sink", "shape_assertion", "stablehlo.",
    # the markers of --deep
    "allranks_",
)  # fmt: skip
MPI_TARGET = r"(?:allranks_)?mpi_\w+_ffi"
_LOCAL_OR_TRACED = re.compile(rf"te_(?!ep_|gemm)|{MPI_TARGET}")  # in TransformerEngine, only those two may use NCCL
_CAMEL_CASE = re.compile(r"[A-Z][A-Za-z0-9]*")
_TPU_BODY = re.compile(r'"body": ?"([\w+/=]*)"')
_GPU_BODY = re.compile(r'[{ ]module = "((?:[^"\\]|\\.)*+)"')


def target(line: HloLine) -> str:
    """The name of the code that a custom call runs. Empty for any other instruction."""
    if line.opcode != "custom-call":
        return ""
    if match := _TARGET.search(line.rest):
        return match[1]
    return ""


def has_kernels(text: str) -> bool:
    """A quick test that never misses a call that `communicates`."""
    return any(name in text and mark.search(text) for name, mark in _MARKS.items())


def communicates(line: HloLine) -> bool:
    """Whether it calls a kernel that reaches other devices."""
    mark = _MARKS.get(target(line))
    if mark is None:
        return False
    return bool(mark.search(line.rest))


def unknown_targets(text: str) -> tuple[str, ...]:
    """The targets of the calls into code that may communicate without a sign of it in the program."""
    found = set()
    for match in _TARGET.finditer(text):
        rest_of_line = text[match.end() : text.find("\n", match.end())]
        if not _is_known(match[1], rest_of_line):
            found.add(match[1])
    return tuple(sorted(found))


def _is_known(name: str, attributes: str) -> bool:
    if name in _MARKS or name.startswith(_HARMLESS) or _LOCAL_OR_TRACED.match(name):
        return True
    if "API_VERSION_TYPED_FFI" in attributes:  # a user's call, whatever its name
        return False
    return bool(_CAMEL_CASE.fullmatch(name))  # XLA's own, such as Sharding, TopK and AllocateBuffer


def kernel_code(line: HloLine) -> bytes:
    """The MLIR bytecode of a Pallas kernel. Empty for any other instruction."""
    if match := _TPU_BODY.search(line.rest):
        return base64.b64decode(match[1])
    if match := _GPU_BODY.search(line.rest):
        return re.sub(rb"\\([0-9A-F]{2}|.)", _escaped_byte, match[1].encode(errors="replace"))
    return b""


def _escaped_byte(escape: re.Match[bytes]) -> bytes:
    if len(escape[1]) == 2:
        return bytes([int(escape[1], 16)])
    return escape[1]
