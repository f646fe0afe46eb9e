"""`optimizer.groups` and `optimizer.no_decay`: which weights get which rates."""

from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

import keras

from gacli.compat.layers import children
from gacli.compat.optimizer_groups import Rates
from gacli.config.schema.optimizers import OptimizerConfig
from gacli.errors import UserError
from gacli.messages import counted, did_you_mean

PATHS_SHOWN = 8


def weight_rates(
    config: OptimizerConfig,
    model: keras.Model,
    weights: Sequence[keras.Variable],
    notify: Callable[[str], None],
) -> list[tuple[keras.Variable, Rates]]:
    """Pair each weight that a pattern matches with its rates. `weights` may include a loss's."""
    if not (config.groups or config.no_decay):
        return []
    in_model = {id(weight): path for weight, path in _paths(model, "")}
    paths = [in_model.get(id(weight), f"loss/{weight.name}") for weight in weights]

    def matching(key: str, patterns: Sequence[str]) -> set[int]:
        found: set[int] = set()
        for pattern in patterns:
            indices = {
                index
                for index, weight in enumerate(weights)
                if matches(pattern, paths[index]) or matches(pattern, weight.path)
            }
            if not indices:
                raise _no_match(key, pattern, paths)
            found |= indices
        return found

    rates: dict[int, Rates] = {}
    shares = []
    for index, group in enumerate(config.groups):
        key = f"optimizer.groups.{index}"
        members = matching(f"{key}.match", group.match) - rates.keys()
        if not members:
            raise UserError(
                f"{key} matches only weights that earlier groups have taken, and a weight joins "
                "the first group that matches it. Put the narrower group first."
            )
        rates |= dict.fromkeys(members, Rates(group.learning_rate_scale, group.weight_decay))
        shares.append(f"{len(members):,} in the group {', '.join(group.match)}")
    undecayed = matching("optimizer.no_decay", config.no_decay)
    rates |= {index: rates.get(index, Rates())._replace(weight_decay=0) for index in undecayed}
    shares += [f"{len(undecayed):,} without decay"] if undecayed else []
    notify(f"Of {counted(len(weights), 'trained weight')}: {'; '.join(shares)}.")
    return [(weights[index], own) for index, own in rates.items()]


def matches(pattern: str, path: str) -> bool:
    """A pattern stands for one or more whole, consecutive names. Slashes and dots divide names."""
    return fnmatchcase(f"/{path}/".replace(".", "/"), f"*/{pattern}/*".replace(".", "/"))


def _paths(layer: keras.Layer, prefix: str) -> Iterator[tuple[keras.Variable, str]]:
    """Yield each weight with its path. Keras's own omit a nested model that was built first."""
    inner = {id(weight) for child in children(layer) for weight in child.weights}
    yield from (
        (weight, prefix + weight.name) for weight in layer.weights if id(weight) not in inner
    )
    for child in children(layer):
        # The layers of a Hugging Face model have their whole paths as their names.
        yield from _paths(child, f"{'' if '.' in child.name else prefix}{child.name}/")


def _no_match(key: str, pattern: str, paths: Sequence[str]) -> UserError:
    names = [name for path in paths for name in path.replace(".", "/").split("/")]
    half = PATHS_SHOWN // 2
    shown = paths if len(paths) <= PATHS_SHOWN else [*paths[:half], "…", *paths[-half:]]
    return UserError(
        f"{key}: '{pattern}' matches no trained weight.{did_you_mean(pattern, {*names, *paths})} "
        f"Give a layer's or a weight's whole name, with * for any text. The weights are "
        f"{', '.join(shown)}."
    )
