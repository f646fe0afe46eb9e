# An .npz file at dataset.path, with x_train and y_train.
_target_: gacli.data.arrays.open_arrays
