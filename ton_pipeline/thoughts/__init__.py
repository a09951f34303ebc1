"""The thoughts that SFT learns from: reverse thinking, a model's own samples, and thought dropout."""
