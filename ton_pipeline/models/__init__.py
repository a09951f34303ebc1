"""Model families, chat formats, checkpoints and adapters."""
