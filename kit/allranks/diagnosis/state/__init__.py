"""Where each rank stands by itself: its open calls, its stack, and its start and exit."""
