"""The DuckDB file that users query."""
