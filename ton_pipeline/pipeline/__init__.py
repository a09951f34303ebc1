"""From experiment files to stages that have run."""
