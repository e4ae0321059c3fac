"""`allranks run`: a script on fresh local ranks, once or in a hunt for races."""
