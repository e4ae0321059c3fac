"""Hooks into JAX: launches, their completion, compilations and the coordination service."""
