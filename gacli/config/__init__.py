"""The typed config and its composition. Never imports TensorFlow."""
