"""AutoDist's `resource_spec.yml`."""

import re
from pathlib import Path
from typing import Any

from gacli.cluster.members import (
    FIRST_PORT,
    LAST_PORT,
    Login,
    Member,
    check_addresses,
    split_address,
)
from gacli.config.yaml_file import read_yaml
from gacli.errors import UserError
from gacli.messages import did_you_mean
from gacli.safe_text import HIDDEN

NODE_KEYS = ("address", "gpus", "cpus", "chief", "ssh_config", "network_bandwidth")
SSH_KEYS = ("username", "port", "key_file", "python_venv", "shared_envs")


def read_resource_spec(path: Path, first_port: int | None = None) -> tuple[Member, ...]:
    """The spec's nodes, with the chief first."""
    if not path.exists():
        raise UserError(
            f"strategy.resource_spec: there is no file {path}. Give its path, or do without it "
            "by strategy=auto."
        )
    given = read_yaml(path)
    try:
        spec = _keys(given, "the file", ("nodes", "ssh"))
        groups = _keys(spec.get("ssh", {}), "ssh")
        logins = {name: _login(group, f"ssh.{name}", path) for name, group in groups.items()}
        return _members(spec.get("nodes"), logins, first_port or FIRST_PORT)
    except ValueError as error:
        text = str(error)
        raise UserError(f"{path}: {text}{'' if text[-1] in '.?' else '.'}") from error


def _keys(given: Any, where: str, known: tuple[str, ...] | None = None) -> dict[str, Any]:
    """A mapping, less the keys that were left empty."""
    if not isinstance(given, dict):
        example = f", such as `{known[0]}:`" if known else ""
        raise ValueError(f"{where} must hold keys and values{example}")
    for key in map(str, given):
        if known and key not in known:
            hint = did_you_mean(key.lower(), known) or f" Its keys are {', '.join(known)}."
            raise ValueError(f"unknown key '{key}' in {where}.{hint}")
    return {str(key): value for key, value in given.items() if value is not None}


def _members(given: Any, logins: dict[str, Login], first_port: int) -> tuple[Member, ...]:
    if not isinstance(given, list) or not given:
        raise ValueError("nodes must list one node or more, each starting `- address: HOST`")
    nodes = [_keys(node, f"node {n + 1}", NODE_KEYS) for n, node in enumerate(given)]
    for n, node in enumerate(nodes):
        if not isinstance(node.get("address"), str):
            raise ValueError(f"node {n + 1} needs an address: a host or host:port")
        if not isinstance(node.get("chief", False), bool):
            raise ValueError(f"chief of {node['address']} must be true or false, without quotes")
    chiefs = [n for n, node in enumerate(nodes) if node.get("chief") or len(nodes) == 1]
    if not chiefs:
        raise ValueError("no node is the chief. Put `chief: true` on the one where gacli starts")
    if len(chiefs) > 1:
        names = " and ".join(nodes[n]["address"] for n in chiefs)
        raise ValueError(f"{names} are each marked as the chief. Keep `chief: true` on one")

    members = [
        _member(node, first_port + n, logins, is_chief=n in chiefs) for n, node in enumerate(nodes)
    ]
    members.insert(0, members.pop(chiefs[0]))
    check_addresses(tuple(members))
    counts = [f"{len(m.devices or ())} {str(m.accelerator).upper()}" for m in members]
    if len(set(counts)) > 1:
        listed = ", ".join(f"{m.host} has {n}" for m, n in zip(members, counts, strict=True))
        raise ValueError(f"unequal device counts: {listed}. List as many, of one kind, on each")
    return tuple(members)


def _member(node: dict[str, Any], port: int, logins: dict[str, Login], is_chief: bool) -> Member:
    address = node["address"].strip()
    host, own_port = split_address(address)
    gpus, cpus = (_ids(node.get(key, []), f"{key} of {address}") for key in ("gpus", "cpus"))
    group = str(node["ssh_config"]) if "ssh_config" in node else None
    if group is not None and group not in logins:
        hint = did_you_mean(group, logins) or " Add it."
        raise ValueError(f"{address} names the SSH group '{group}', which is not under ssh.{hint}")
    if group is None and not is_chief:
        raise ValueError(
            f"{address} has no SSH group. Give it `ssh_config: NAME`, and add NAME under ssh; "
            "an empty group, `NAME: {}`, leaves everything to your SSH config"
        )
    return Member(
        host=host,
        port=own_port or port,
        accelerator="gpu" if gpus else "cpu",
        devices=gpus or cpus or (0,),
        login=None if is_chief or group is None else logins[group],
    )


def _ids(given: Any, where: str) -> tuple[int, ...]:
    # A bare number could be a count or an id, so it is not guessed at.
    if not isinstance(given, list) or not all(str(item).isdecimal() for item in given):
        raise ValueError(f"{where} must be a list of ids, such as [0, 1], not {given!r}")
    ids = tuple(int(item) for item in given)
    if len(set(ids)) < len(ids):
        raise ValueError(f"{where} lists an id twice")
    return ids


def _login(given: Any, where: str, spec: Path) -> Login:
    group = _keys(given, where, SSH_KEYS)
    variables = _keys(group.pop("shared_envs", {}), f"{where}.shared_envs")
    for key, value in (group | variables).items():
        if isinstance(value, list | dict) or "\0" in str(value):
            raise ValueError(f"{key} in {where} must be one value")  # It may be a secret.
    for name in variables:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            shown = re.sub(r"(?<=[=:]).+", HIDDEN, name)  # `{TOKEN=secret}` is one name in YAML.
            raise ValueError(f"'{shown}' in {where}.shared_envs is not a variable's name")
    texts = {key: str(value) for key, value in group.items() if value != ""}
    port = texts.get("port")
    if port is not None and not (port.isdecimal() and 0 < int(port) <= LAST_PORT):
        raise ValueError(f"{where}.port must be a number from 1 to {LAST_PORT}, not '{port}'")
    key_file = texts.get("key_file")
    return Login(
        username=texts.get("username"),
        port=int(port) if port else None,
        key_file=key_file and str(spec.parent / Path(key_file).expanduser()),
        setup=texts.get("python_venv"),
        environment={
            name: str(value).lower() if isinstance(value, bool) else str(value)
            for name, value in variables.items()
        },
    )
