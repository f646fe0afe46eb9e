# Images in a folder per class, under dataset.path.
_target_: gacli.data.image_folder.open_image_folder
