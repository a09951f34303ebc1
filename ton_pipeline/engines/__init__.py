"""Models as they are loaded and prompted, and what generates their text: vLLM, a server or transformers."""
