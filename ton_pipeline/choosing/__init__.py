"""Decides when a model thinks: the gain of a thought, a probe that predicts it, and the edit that applies it."""
