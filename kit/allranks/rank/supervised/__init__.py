"""What `notebook`, `pytest_session` and `run` share: they join a cluster, take its requests, and have the guard."""
