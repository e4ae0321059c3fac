"""Start the hub, and from it the ranks: ipyparallel's engines, or plain processes."""
