"""Judge what a log states.

`standing` tells the failures that count from their echoes, and `first_cause` finds the culprits of the first. `rules`
gives that its place among the rules on calls. `hangs` says whether open calls show a hang, `dumps` whether stacks
do, and `thunks` where the GPUs stood. `notes` says the rest, and `quoting` shows the lines.
"""
