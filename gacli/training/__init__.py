"""Assembly of a run: strategy, data, model, wrapper, fit."""
