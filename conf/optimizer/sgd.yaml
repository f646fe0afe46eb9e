# Stochastic gradient descent, with optional momentum.
_target_: keras.optimizers.SGD
