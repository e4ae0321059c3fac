"""Collect what the ranks print, and show it in a notebook or a terminal."""
