# A fresh process per job on this host; see sweep.parallel.
_target_: hydra_plugins.gacli_plugins.ProcessLauncher
