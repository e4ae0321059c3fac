"""What users call: the magics, the `allranks` command and the pytest plugin."""
