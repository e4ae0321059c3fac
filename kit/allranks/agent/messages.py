"""Add the runtime's warnings and last words to a rank's trace, which must not grow with a noisy job's age."""

from __future__ import annotations

import threading
from collections import deque

from allranks.runtimes.messages import StandingMessages, classify, is_withdrawal
from allranks.trace.entries.process import Message
from allranks.trace.writing.live import Journal

_WRITTEN_AT_ONCE = 1000
_HELD = 50


class _Quota:
    def __init__(self) -> None:
        self.left = _WRITTEN_AT_ONCE
        self.held: deque[Message] = deque(maxlen=_HELD)


class RuntimeMessages:
    """Writes the first messages at once. After those, it holds the latest until something is wrong."""

    def __init__(self, status: Journal) -> None:
        self._status = status
        self._fatal, self._warnings = _Quota(), _Quota()  # apart, so that no flood of warnings pushes last words out
        self._written = StandingMessages()
        self._lock = threading.Lock()

    def add(self, message: Message) -> None:
        quota = self._warnings
        if classify(message.text).is_fatal:
            quota = self._fatal
        with self._lock:
            if is_withdrawal(message.text) and self._written.withdraw(message.text):
                self._status.add(message)  # whatever the quota, or its warning would stand for good
            elif quota.left:
                quota.left -= 1
                self._write(message)
            else:
                quota.held.append(message)

    def write_held(self) -> None:
        with self._lock:
            for message in sorted([*self._fatal.held, *self._warnings.held], key=lambda message: message.time):
                self._write(message)
            self._fatal.held.clear()
            self._warnings.held.clear()

    def _write(self, message: Message) -> None:
        self._written.add(message.text)
        self._status.add(message)
