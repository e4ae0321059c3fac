"""The entries of a rank's status journal, by subject, and what they share with those of its `tables`.

Tags and field names are part of the trace format: a class may be renamed, but they may not. A new field needs a
default, so that older traces still open. A new entry is listed in `status`.
"""
