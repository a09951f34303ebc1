"""The predictions and scores stages."""
