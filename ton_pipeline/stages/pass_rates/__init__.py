"""The pass_rates stage: the measurement behind adaptive dropout."""
