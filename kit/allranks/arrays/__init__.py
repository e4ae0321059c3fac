"""Describe, walk and read arrays on a rank, without launching anything."""
