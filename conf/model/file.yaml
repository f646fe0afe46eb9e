# A .keras file with its weights (model.path).
_target_: gacli.models.file.build
