"""Describe, walk and read arrays on a rank, without a launch that the program or another rank would notice."""
