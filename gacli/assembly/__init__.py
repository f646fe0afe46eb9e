"""The recipe made real: the data, the model, the objective and the optimizer of a config."""
