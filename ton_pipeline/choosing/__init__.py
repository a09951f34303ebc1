"""Decides when a model thinks and when it stops: the labels, the probes that predict them, and the edits."""
