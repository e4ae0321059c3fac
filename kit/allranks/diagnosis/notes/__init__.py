"""What is worth a word, though it is no finding. `rules` has the list."""
