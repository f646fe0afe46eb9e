# Every combination of the swept values.
_target_: hydra_plugins.gacli_plugins.GridSweeper
params: null
