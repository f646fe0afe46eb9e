"""A run's folder, its files and its reports. Never imports TensorFlow."""
