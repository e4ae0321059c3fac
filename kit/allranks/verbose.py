"""The kit's own log: errors that it survives, and would otherwise drop unseen.

It is silent unless `--verbose` or ALLRANKS_VERBOSE=1 turns it on. The variable is what carries that choice to the
hub, the ranks and their agents.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import traceback
from collections.abc import Iterator

VARIABLE = "ALLRANKS_VERBOSE"
FAULTS_VARIABLE = "_ALLRANKS_FAULTS"  # names the file in which the kit's own tests collect unexpected errors

# These mean a mistake of ours, or a library that has changed, even where we are prepared for them.
_NEVER_EXPECTED = (AttributeError, ImportError, TypeError)

# Outside logging's hierarchy, so that a user's own logging set-up neither shows our lines nor silences them.
logger = logging.Logger("allranks")
logger.disabled = not os.environ.get(VARIABLE)
_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter("allranks[%(process)d] %(module)s: %(message)s"))
logger.addHandler(_handler)


def be_verbose() -> None:
    """Turn the log on, here and in the processes that this one starts."""
    os.environ[VARIABLE] = "1"
    logger.disabled = False


@contextlib.contextmanager
def tolerate(action: str, *errors: type[BaseException]) -> Iterator[None]:
    """Like `contextlib.suppress`, but the log says that `action`, such as "flush the output", failed.

    Name the `errors` that normal operation brings, such as those of a closed link. Add `Exception` where nothing may
    reach the user's program. An error that only `Exception` catches is unexpected, and fails the kit's own tests.
    """
    try:
        yield
    except errors as error:
        logger.debug("could not %s", action, exc_info=True, stacklevel=3)
        if not _is_expected(error, errors):
            _tell_the_tests(action, error)


def _is_expected(error: BaseException, errors: tuple[type[BaseException], ...]) -> bool:
    named = tuple(kind for kind in errors if kind is not Exception)
    return isinstance(error, named) and not isinstance(error, _NEVER_EXPECTED)


def _tell_the_tests(action: str, error: BaseException) -> None:
    """Append the error to the tests' file, if there is one. All processes share it, so it gets a single write."""
    path = os.environ.get(FAULTS_VARIABLE)
    if not path:
        return
    with contextlib.suppress(OSError):  # the test run is over
        line = json.dumps({"action": action, "traceback": "".join(traceback.format_exception(error))})
        with open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
            file.write(f"{line}\n".encode())
