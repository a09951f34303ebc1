"""The backend for CPUs. It needs no compiler, and deleting this folder costs only speed."""
