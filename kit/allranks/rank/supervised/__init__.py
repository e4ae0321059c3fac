"""What `notebook` and `run` share: their ranks join a cluster, take its requests, and have the guard."""
