# Dense layers over the flattened input.
_target_: gacli.models.mlp.build
