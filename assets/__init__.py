"""Dagster definitions. They wire and display, and compute nothing."""
