"""Processes, the budget and buffers. It runs any ``PlanInterface``, and cannot import a kind of plan."""
