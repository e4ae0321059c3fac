"""The kit's own log: errors that it survives, and would otherwise drop unseen.

It is silent unless `--verbose` or ALLRANKS_VERBOSE=1 turns it on. The variable is what carries that choice to the
hub, the ranks and their agents.
"""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator

VARIABLE = "ALLRANKS_VERBOSE"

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
    """Like `contextlib.suppress`, but the log says that `action`, such as "flush the output", failed."""
    try:
        yield
    except errors:
        logger.debug("could not %s", action, exc_info=True, stacklevel=3)
