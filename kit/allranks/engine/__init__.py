"""What runs in an ipyparallel engine to make it a rank. `rank.Rank` answers the notebook's requests."""
