"""Checks the fast path on a device, with random weights. It needs torch and transformers alone, and no network."""
