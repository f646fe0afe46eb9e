"""Everything that leans on private Keras or TensorFlow API."""
