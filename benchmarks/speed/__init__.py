"""gacli's training speed beside Keras, GradientAccumulator and Lightning."""
