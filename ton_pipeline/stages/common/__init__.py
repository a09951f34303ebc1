"""What several stages use. It is no stage."""
