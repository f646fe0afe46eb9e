"""Runs a model over a split without training it, and scores the outputs."""
