"""Normalises and stores images, finds copies of them, and converts boxes."""
