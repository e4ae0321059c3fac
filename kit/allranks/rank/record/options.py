"""What a user chooses for a recording. `allranks record` and `allranks.record()` share it, and so its checks."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NamedTuple

from allranks.errors import AllranksError
from allranks.protocol.checks import Checks
from allranks.rank.record.url_check import refuse_if_unusable
from allranks.trace.cause import Cause
from allranks.trace.storage import check_path_for_trace, urls

_CAUSES = [str(cause) for cause in Cause if cause not in (Cause.NONE, Cause.DIFFERS)]


class RecordOptions(NamedTuple):
    out: str  # an absolute path, or a URL
    checks: Checks  # its timeout is set
    abort: bool  # end a job that hangs, once its verdict is in the log
    abort_on: tuple[str, ...]  # the causes of further findings that end the job


def checked_options(
    out: str | os.PathLike[str], checks: Checks, *, abort: bool, abort_on: str | Iterable[str]
) -> RecordOptions:
    """Return the options as the agent needs them. Raises AllranksError for those that cannot work."""
    if not isinstance(out, str | os.PathLike):
        raise AllranksError(f"The place for the trace must be a path or a URL, not {out!r}.")
    causes = _causes(abort_on)
    return RecordOptions(_address(out), checks, abort, causes)


def _address(out: str | os.PathLike[str]) -> str:
    """Return a URL as it is, and a path as an absolute one, since the program may change its folder."""
    address = urls.as_text(out)
    if not address:
        raise AllranksError("The place for the trace is empty. Give a folder, or a URL such as gs://bucket/traces.")
    if urls.is_url(address):
        refuse_if_unusable(address)
        return address
    check_path_for_trace(address)
    return os.path.join(os.getcwd(), address)


def _causes(given: str | Iterable[str]) -> tuple[str, ...]:
    """Return the names in a text such as "values,order", or in several."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    causes = []
    for text in given:
        for word in str(text).split(","):
            cause = word.strip()
            if cause == Cause.DIFFERS:
                raise AllranksError("Cannot abort on 'differs', which takes a second run. Use `allranks diff`.")
            if cause not in _CAUSES:
                raise AllranksError(f"Cannot abort on {cause!r}, which is no cause. Choose from: {', '.join(_CAUSES)}.")
            causes.append(cause)
    return tuple(dict.fromkeys(causes))
