"""The lines that XLA, GPU libraries and the TPU runtime write to stderr when something is wrong below JAX.

Agents pick these lines out of a rank's output, and the log reader out of a file. XLA withdraws its warning that a
thread may be stuck once the wait ends, so only the messages that still stand count as evidence.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

_WARNING = "may be stuck"
_WITHDRAWAL = "hread is unstuck"  # "Thread is" or "This thread is"

# Every runtime message holds one of these, so that a long log can be searched for them quickly.
WAIT_KEYWORDS = (_WARNING, _WITHDRAWAL, "Termination timeout", "failed to finish in")
GPU_KEYWORDS = ("CUDA", "ROC", "HIP", "hipError", "HSA_", "GPU node")
_KEYWORDS = (*WAIT_KEYWORDS, *GPU_KEYWORDS, "CCL", "nccl", "unexpected", "Megascale", "are unhealthy")

_MESSAGE = re.compile(
    r"""
    has\ been\ waiting\ for\ .{0,4000}may\ be\ stuck | [Tt]hread\ is\ unstuck | Termination\ timeout\ (?:for|of)\b
    | \b[NR]CCL\ (?:WARN|[Ee]rror|failure|operation\ .{0,400}failed)
    | \bnccl(?:UnhandledCuda|System|Internal|Remote)Error | \bncclInvalid(?:Usage|Argument)
    | \b(?:CUDA|ROCM|HIP|HSA_STATUS)_ERROR | \bhipError[A-Z] | \b(?:CUDA|ROC[Mm]|HIP)\ (?:runtime\ )?(?:error|failure)\b
    | Memory\ access\ fault\ by\ GPU\ node | HW\ Exception\ by\ GPU\ node
    | Halt\ is\ unexpected | halted\ unexpectedly | Megascale\ detects\ a\ hang | \.cc:.*failed\ to\ finish\ in\ [0-9]
    | tasks\ are\ unhealthy
    """,
    re.VERBOSE,
)
# Healthy jobs print these: on a host without a GPU, where the allocator retries with less, and where NCCL falls back
# to another network.
_HARMLESS = re.compile(
    r"cuInit|hipInit|NO_DEVICE|NoDevice|failed to allocate .{0,80} from device|[NR]CCL INFO"
    r"|CCL WARN (?:NET/Plugin|Failed to open libibverbs|NET/IB : (?:No device|Unable to open)|NET/OFI .*initializ)"
)
_ID = re.compile(r"\[id=(-?[0-9]+)\]")
_SUBJECT = re.compile(r"waiting for `([^`]*)`|(RendezvousKey\{[^{}]*\})")
_THREAD = re.compile(r"\b[IWEF][0-9]{4} [0-9:.]+ +([0-9]+) ")


def is_runtime_message(line: str) -> bool:
    if not any(word in line for word in _KEYWORDS):
        return False
    return bool(_MESSAGE.search(line)) and not _HARMLESS.search(line)


def is_withdrawal(line: str) -> bool:
    return _WITHDRAWAL in line


def standing(lines: Sequence[str]) -> list[str]:
    """Return the runtime messages that no later line withdraws, in order."""
    messages = Messages()
    for line in filter(is_runtime_message, lines):
        messages.add(line)
    return messages.standing


class Messages:
    """The runtime messages of one process, as they come. Each thread warns and withdraws on its own."""

    def __init__(self) -> None:
        self.standing: list[str] = []
        self.withdrawn = 0

    def add(self, line: str) -> None:
        if not is_withdrawal(line):
            self.standing.append(line)
            return
        self.withdrawn += 1
        self.withdraw(line)

    def withdraw(self, withdrawal: str) -> bool:
        """Return whether the line withdraws a standing warning."""
        if self._remove_warning(withdrawal, (_THREAD, _ID, _SUBJECT)):
            return True
        # A rendezvous ends for all of its threads, so its name is enough if the thread's own warning is lost.
        return bool(_SUBJECT.search(withdrawal)) and self._remove_warning(withdrawal, (_SUBJECT,))

    def _remove_warning(self, withdrawal: str, fields: Sequence[re.Pattern[str]]) -> bool:
        """Remove the latest warning that agrees with the withdrawal on these fields. Return whether there was one."""
        for index in reversed(range(len(self.standing))):
            message = self.standing[index]
            if _WARNING in message and _agree(withdrawal, message, fields):
                del self.standing[index]
                return True
        return False


def _agree(withdrawal: str, warning: str, fields: Sequence[re.Pattern[str]]) -> bool:
    """Compare only the fields that both lines state, since versions of XLA differ in what a withdrawal repeats."""
    for field in fields:
        in_withdrawal, in_warning = field.search(withdrawal), field.search(warning)
        if in_withdrawal and in_warning and in_withdrawal.groups() != in_warning.groups():
            return False
    return True
