"""Datasets, fetched by index."""
