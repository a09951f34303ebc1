"""The fast path: sequences packed as a prefix tree, for training and for decoding."""
