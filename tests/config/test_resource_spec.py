from pathlib import Path

import pytest

from gacli.cluster.discovery import find_cluster
from gacli.cluster.members import Login
from gacli.cluster.resource_spec import read_resource_spec
from gacli.config.compose import compose
from gacli.config.schema.strategy import StrategyConfig
from gacli.config.yaml_file import read_yaml
from gacli.errors import UserError

SPEC = """\
nodes:
  - address: second
    gpus: [2, 3]
    cpus: [0]
    ssh_config: lab
    network_bandwidth: 10
  - address: 10.0.0.1
    gpus: [0, 1]
    chief: true
  - address: third:2222
    gpus: [0, 1]
    ssh_config: plain
ssh:
  plain: {}
  lab:
    username: trainer
    port: 2200
    key_file: keys/lab
    python_venv: source venv/bin/activate
    shared_envs: {THREADS: 4, GROW: true, EMPTY: ''}
"""


@pytest.fixture
def write(tmp_path):
    def write(text):
        (tmp_path / "spec.yml").write_text(text)
        return tmp_path / "spec.yml"

    return write


def test_the_chief_comes_first_and_ports_count_up(write, tmp_path):
    chief, second, third = read_resource_spec(write(SPEC))
    assert [chief.address, second.address, third.address] == [
        *("10.0.0.1:15001", "second:15000", "third:2222")
    ]
    assert (second.accelerator, second.devices) == ("gpu", (2, 3))
    assert (chief.login, third.login) == (None, Login())
    assert second.login == Login(
        username="trainer",
        port=2200,
        key_file=str(tmp_path / "keys/lab"),
        setup="source venv/bin/activate",
        environment={"THREADS": "4", "GROW": "true", "EMPTY": ""},
    )


@pytest.mark.parametrize(
    ("keys", "devices"), [("", ("cpu", (0,))), (", gpus: [], cpus: [0, 1]", ("cpu", (0, 1)))]
)
def test_a_lone_node_is_the_chief(write, keys, devices):
    (node,) = read_resource_spec(write(f"nodes: [{{address: localhost{keys}}}]"))
    assert (node.accelerator, node.devices, node.login) == (*devices, None)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (
            "network_bandwidth: 10",
            "chief: true",
            "second and 10.0.0.1 are each marked as the chief",
        ),
        ("chief: true", "ssh_config: lab", "no node is the chief"),
        ("chief: true", "chief: 'false'", "true or false"),
        ("gpus: [2, 3]", "gpu: [2, 3]", "unknown key 'gpu' in node 1. Did you mean 'gpus'?"),
        ("username", "user_name", "unknown key 'user_name' in ssh.lab"),
        ("nodes:", "Nodes:", "unknown key 'Nodes' in the file. Did you mean 'nodes'?"),
        ("ssh_config: lab", "ssh_config: labs", "SSH group 'labs', which is not under ssh"),
        ("    ssh_config: lab\n", "", "second has no SSH group"),
        ("[2, 3]", "[2]", "unequal device counts: 10.0.0.1 has 2 GPU, second has 1 GPU"),
        ("gpus: [2, 3]\n    cpus: [0]", "cpus: [0, 1]", "second has 2 CPU"),
        ("[2, 3]", "2", "gpus of second must be a list of ids"),
        ("[2, 3]", "[2, -3]", "gpus of second must be a list of ids"),
        ("[2, 3]", "[2, 2]", "lists an id twice"),
        ("third:2222", "second:15000", "two workers have the address second:15000"),
        ("third:2222", "-oProxyCommand=x", "is not a host"),
        ("- address: second", "- address:", "node 1 needs an address"),
        ("port: 2200", "port: ssh", "ssh.lab.port must be a number"),
        ("THREADS", "A=B", "'A=***' in ssh.lab.shared_envs is not a variable's name"),
        ("username: trainer", "username: [a]", "must be one value"),
        (SPEC, "", "the file must hold keys"),
        (SPEC, "nodes: []", "one node or more"),
    ],
)
def test_a_faulty_spec_is_refused_by_name(write, old, new, named):
    path = write(SPEC.replace(old, new))
    with pytest.raises(UserError) as caught:
        read_resource_spec(path)
    assert str(caught.value).startswith(f"{path}: ") and named in str(caught.value)


def test_a_strategy_that_cannot_follow_the_spec_is_refused(write):
    with pytest.raises(UserError, match="lists 3 nodes, which strategy=mirrored cannot use"):
        find_cluster(StrategyConfig(name="mirrored", resource_spec=write(SPEC)), {})


def test_the_example_is_a_valid_spec():
    members = read_resource_spec(Path(__file__).parents[2] / "examples/resource_spec.yml")
    assert [member.address for member in members] == ["10.0.0.1:15000", "10.0.0.2:15001"]
    assert members[1].login.key_file == str(Path.home() / ".ssh/id_ed25519")


def test_the_kubeflow_example_gives_every_pod_one_valid_command():
    job = read_yaml(Path(__file__).parents[2] / "examples/tfjob.yaml")
    roles = job["spec"]["tfReplicaSpecs"].values()
    chief, worker = (role["template"]["spec"]["containers"][0]["args"] for role in roles)
    assert chief == worker and chief[0] == "train"
    config = compose(chief[1:])
    assert (config.strategy.name, config.resume) == ("multi_worker", "auto")
