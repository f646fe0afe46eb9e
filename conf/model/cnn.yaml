# Convolutions with max pooling, then dense layers.
_target_: gacli.models.cnn.build
