"""The results of experiments: the DuckDB warehouse and the HTML report."""
