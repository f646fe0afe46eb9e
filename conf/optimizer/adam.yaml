# Adam.
_target_: keras.optimizers.Adam
