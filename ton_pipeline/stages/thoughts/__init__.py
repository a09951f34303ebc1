"""The thoughts stage: reverse thinking."""
