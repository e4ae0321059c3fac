"""Write a trace.

A rank writes to anonymous files (`live`), which its agent follows (`trace.changes`). From there a trace gets into a
storage in one of two ways: as whole files, once (`save`), or by changing files while the job runs (`in_place`).
"""
