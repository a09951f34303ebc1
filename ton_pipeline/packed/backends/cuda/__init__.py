"""The backend for NVIDIA GPUs, where launching a kernel costs more than its arithmetic."""
