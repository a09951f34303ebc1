"""The export of a trained model, and the ways to use it: `Model`, `ton predict` and `ton serve`."""
