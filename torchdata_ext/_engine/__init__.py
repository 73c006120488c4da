"""Runs a plan. Each subpackage is one place where code runs; the modules here are shared by several."""
