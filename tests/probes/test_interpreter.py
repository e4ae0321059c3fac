"""Private offsets of CPython are followed only once they have proved right."""

import itertools
import sys

from allranks.rank.probes import interpreter


def test_only_the_right_offsets_are_used(monkeypatch):
    version = sys.version_info[:2]
    right = interpreter._FRAME_OFFSETS[version]
    assert interpreter.frame_offsets() == right
    for field, shift in itertools.product(right._fields, (8, 16, 2**40)):
        wrong = right._replace(**{field: getattr(right, field) + shift})
        monkeypatch.setitem(interpreter._FRAME_OFFSETS, version, wrong)
        assert interpreter.frame_offsets() is None, wrong
