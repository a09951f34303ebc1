"""The fast path's tuning for CPUs."""
