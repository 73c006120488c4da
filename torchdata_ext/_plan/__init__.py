"""Turns a graph or a DataLoader's arguments into a plan. A plan is data, and making one starts nothing."""
