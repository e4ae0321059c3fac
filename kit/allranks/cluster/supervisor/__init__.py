"""See a cell through: watch it, stop it at a finding, and leave the ranks as usable as they can be.

The decisions are those of `allranks.diagnosis.timing`. This package carries them out.
"""
