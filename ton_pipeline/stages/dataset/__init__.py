"""The dataset stage: any source, read into one schema."""
