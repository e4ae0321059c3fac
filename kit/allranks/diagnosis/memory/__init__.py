"""Whose memory grows, where, and for how long that can go on.

`growth`  tells a leak from a cache, a sawtooth or a warm-up, in one series; a recorded rank's agent asks it too
`limits`  adds up the ranks that share a limit
`leaks`   puts both together with the rank's records and lines
`figures` says how full the memory was when a rank failed, and `wording` what a leak amounts to
"""
