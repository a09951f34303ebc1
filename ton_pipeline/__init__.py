"""Teach a vision-language model when to think."""
