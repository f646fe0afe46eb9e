"""Exact gradient accumulation for Keras 3. Start with `step.py`, the whole training step."""
