"""Copies a run's folder to MLflow or W&B, from a process of its own that training never waits for.

`launch/relay.py` starts and watches that process, and `upload.py` is its main module.
"""
