"""The pytest session inside a rank, which runs the tests that have the allranks mark.

The pytest process (`frontends.pytest_plugin`) sends it the steps of `protocol.testing`, each as one cell.
"""
