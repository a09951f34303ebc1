"""One module for each source. Each has `read(options, context)`, which returns its rows."""
