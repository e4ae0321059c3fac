"""One module per kind of log line."""
