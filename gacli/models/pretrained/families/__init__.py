"""The model families that gacli builds itself. Each module lists its own in `FAMILIES`."""
