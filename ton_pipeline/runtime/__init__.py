"""Experiment files, the plan, the store and the workers. It knows what a stage is, and no stage by name."""
