"""Models as the pipeline uses them: loading, prompting, cached features, and checks of their fit."""
