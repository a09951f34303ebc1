"""Exporting a trained model, and asking an exported one."""
