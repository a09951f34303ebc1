"""The gains and choice stages: what a thought gains on each example, and the training of the choice on that."""
