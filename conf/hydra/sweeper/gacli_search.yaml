# The sweeper of `gacli search`.
_target_: hydra_plugins.gacli_plugins.SearchSweeper
params: null
