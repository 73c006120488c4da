"""Runs the cases of any benchmark, and reports their medians.

`rounds` decides the order. For each case and round, `process` starts a `child`, and `memory` watches it from
outside. The figures go into `results`, which `report` turns into Markdown.
"""
