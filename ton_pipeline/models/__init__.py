"""Vision-language models: loading, prompting, and the packed forward pass."""
