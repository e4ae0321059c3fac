"""The panels below the dashboard's timeline.

To add one, write a module here whose function returns a `parts.Panel`, and call it in `Model._panels`. The scripts draw
any panel, and link its rows to the selection.
"""
