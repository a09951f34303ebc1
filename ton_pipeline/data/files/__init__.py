"""Readers of files: CSV, Excel, JSON and Parquet tables, and folders."""
