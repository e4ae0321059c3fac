"""Judge the stacks of a job that was only watched from outside.

Stacks name no peers, so they have `rules` of their own. All but one need the `standstill` of ranks in a wait that
no healthy job explains. `notes` says what was seen where there is none, and `wording` has what both share.
"""
