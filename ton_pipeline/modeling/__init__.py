"""Packing, attention, decoding and the losses. They take values, and need only torch and transformers."""
