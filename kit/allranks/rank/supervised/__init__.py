"""What an engine and a rank of `allranks run` share: they join a cluster, take its requests, and have the guard."""
