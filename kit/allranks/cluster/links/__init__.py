"""The notebook's connections to running ranks: their engines, their agents and the arbiter."""
