"""What `run` and `record` share: start a script as `python` would, and follow its exit."""
