"""What `train` and `search` print in place of training: `--help`, `--cfg` and `--dry-run`."""

from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig, OmegaConf

from gacli.cluster.capacity import expected_replicas
from gacli.cluster.nvidia import gpus_per_process, visible_gpus
from gacli.config.batch import plan_batches
from gacli.config.compose import resolve
from gacli.config.hydra.loader import Loader
from gacli.config.hydra.sources import GROUPS
from gacli.config.keys import unused_key_warnings
from gacli.config.schema.root import DEFAULT_EPOCHS, Config
from gacli.config.yaml_file import dump_yaml
from gacli.errors import UserError
from gacli.launch.resume import auto_folder
from gacli.messages import counted
from gacli.runs.folder import outputs_root

if TYPE_CHECKING:
    from gacli.sweep.plan import Plan


def groups(loader: Loader) -> str:
    return "\n".join(
        f"  {group + '=':<14}{', '.join(loader.get_group_options(group))}" for group in GROUPS
    )


def composed_config(composed: DictConfig, part: str, package: str | None, resolved: bool) -> str:
    keys: Any = OmegaConf.to_container(composed, enum_to_str=True)
    hydra = {"hydra": keys.pop("hydra")}
    del hydra["hydra"]["help"], hydra["hydra"]["hydra_help"]
    if resolved:
        keys = resolve(composed)
    shown = {"job": keys, "hydra": hydra, "all": hydra | keys}[part]
    if package in (None, "_global_"):
        return dump_yaml(shown)
    for name in str(package).split("."):
        if not isinstance(shown, dict) or name not in shown:
            raise UserError(f"--package {package}: the config has no such key.")
        shown = shown[name]
    return f"# @package {package}\n{dump_yaml(shown)}" if isinstance(shown, dict) else f"{shown}\n"


def jobs(sweep: "Plan") -> str:
    if sweep.is_search:
        from gacli.sweep.space import Space

        space, search = Space(sweep), sweep.settings.search
        space.check()
        pruning = "with" if search.prune else "without"
        size = f"{counted(space.budget, 'trial')} by {search.sampler}, {pruning} pruning"
        lines = [f"  {each.input_line}" for each in sweep.swept]
    else:
        lines = [f"{n:>4}  {sweep.describe(job)}" for n, (job, _) in enumerate(sweep.jobs())]
        size = counted(len(lines), "job")
    return "\n".join(
        [f"{size}, ranked by {sweep.rank_by.metric} ({sweep.rank_by.direction}):", *lines]
    )


def plan(config: Config, composed: DictConfig) -> str:
    def chosen(group: str) -> str:
        """The group's option, and the keys that differ from the schema's defaults."""
        section = getattr(config, group)
        keys = section.model_dump(mode="json", exclude_defaults=True)
        name = keys.pop("_target_", None) or keys.pop("name", None) or section.name
        if "_target_" in section.model_dump():
            name = composed.hydra.runtime.choices.get(group) or name
        return " ".join([name, *(f"{key}={value}" for key, value in keys.items())])

    replicas = expected_replicas(config, gpus_per_process(visible_gpus()))
    batches = plan_batches(config, replicas) if replicas else None
    if batches is None:
        step = "The replicas, and so the micro-batches, are counted when the run starts."
    else:
        finer = ", or finer to fit in memory" * (config.accum_steps == "auto")
        step = " ".join(filter(None, [f"{batches.describe()}{finer}.", batches.caveat()]))
    epochs = config.epochs or (None if config.max_steps else DEFAULT_EPOCHS)
    limits = [counted(n, unit) for n, unit in ((epochs, "epoch"), (config.max_steps, "step")) if n]
    is_auto = config.resume == "auto" and not config.run_dir
    folder = auto_folder(config).path if is_auto else f"a new one under {outputs_root()}/"
    rows = {
        **{group: chosen(group) for group in GROUPS if group != "experiment"},
        "step": step,
        "length": " or ".join(limits) + ", whichever ends first" * (len(limits) > 1),
        "precision": config.precision,
        "seed": config.seed,
        "folder": config.run_dir or folder,
    }
    lines = [*rows.items(), *(("warning", text) for text in unused_key_warnings(config))]
    return "\n".join(f"{name:<14}{text}" for name, text in lines)
