"""Forecasts of a run: whether it fits the devices, and how long it takes."""
