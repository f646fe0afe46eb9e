# 5,000 training and 1,000 test images of Fashion-MNIST, bundled.
_target_: gacli.data.tfds_set.open_bundled
