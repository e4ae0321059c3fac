"""A rank's side of sampling must not change its program."""

import gc
import os
import sys

from allranks.protocol.vitals import read_vitals
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.vitals import VitalsWriter


def test_a_collection_is_flagged_without_python_code_in_which_an_interrupt_would_be_lost():
    writer, patches, callbacks_before = VitalsWriter(), Patches(), list(gc.callbacks)
    during, called = [], []

    class Garbage:
        def __del__(self):
            during.append(read_vitals(writer.fd).is_collecting)

    writer.install(patches)
    [callback] = [each for each in gc.callbacks if each not in callbacks_before]
    garbage = Garbage()
    garbage.cycle = garbage
    del garbage
    gc.collect()
    assert (during, read_vitals(writer.fd).is_collecting) == ([True], False)

    sys.setprofile(lambda frame, event, _: called.append(event))
    callback("start", {})
    sys.setprofile(None)
    assert "call" not in called

    patches.undo()
    os.close(writer.fd)
    assert gc.callbacks == callbacks_before
