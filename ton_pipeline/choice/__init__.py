"""The gains and choice stages: what a thought gains on each example, and the fitting of the choice to that."""
