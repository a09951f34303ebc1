"""Reading completions and matching their answers. Pure logic, with no model."""
