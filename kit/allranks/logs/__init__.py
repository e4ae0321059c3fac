"""Read the logs that users already have into the same `Cell` as a trace. See docs/logs.md.

`reader` is the entry point. It takes plain text from `text`, and has the `formats` find calls and messages in it.
`job` turns the calls into records, with the help of `numbering`, `pairing` and `events`.
"""
