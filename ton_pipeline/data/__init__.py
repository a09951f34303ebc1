"""Reads a data set into examples: its sources, files, records, images and splits. It imports no torch."""
