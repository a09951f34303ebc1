"""Reading and checking experiment files."""
