"""Read the values of the conditions that may have sent the ranks different ways."""
