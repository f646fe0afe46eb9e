# Lion: the sign of the momentum.
_target_: keras.optimizers.Lion
