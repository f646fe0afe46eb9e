# A table at dataset.path, with the column dataset.label to predict.
_target_: gacli.data.table.open_csv
