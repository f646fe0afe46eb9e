# RMSprop.
_target_: keras.optimizers.RMSprop
