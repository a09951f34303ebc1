"""Turns a table's records into rows: columns, conversations, golds and options."""
