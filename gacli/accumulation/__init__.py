"""Exact gradient accumulation for Keras 3: the library, and the trainer's step."""
