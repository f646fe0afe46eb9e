# Any tfds set of images or text, by dataset.name or a prepared dataset.path.
_target_: gacli.data.tfds_set.open_tfds
