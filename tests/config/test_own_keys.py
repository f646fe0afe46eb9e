"""Keys and groups of the user's own, as Hydra's users write them."""

import json
from pathlib import Path

import pytest
from hydra.types import RunMode

from gacli.config.compose import check_keys, compose, freeze_settings
from gacli.config.hydra.grid import JobComposer, combinations, sweep_overrides
from gacli.config.hydra.loader import Loader
from gacli.config.hydra.overrides import from_shell
from gacli.errors import UserError
from gacli.runs.config_file import config_from_text, config_to_text

RATE = "optimizer.learning_rate=${lr}"
FILES = {
    "paths/laptop.yaml": "root: /laptop\ndata: ${.root}/data\nlogs: ${oc.env:NOT_SET}",
    "paths/cluster.yaml": "data: /cluster/data",
    "paths/open.yaml": "data: ???",
    "mine.yaml": """
defaults: [config, {paths: laptop}, override /dataset: arrays, _self_]
lr: 0.1
dataset: {path: "${paths.data}/x.npz"}
optimizer: {learning_rate: "${lr}"}
""",
    "experiment/wide.yaml": """# @package _global_
defaults: [/paths: cluster]
width: 64
model: {hidden: ["${width}", "${width}"]}
run_dir: ${paths.data}/run
""",
    "slip.yaml": "defaults: [mine, _self_]\npaths: {dtaa: /elsewhere}",
}


@pytest.fixture(autouse=True)
def in_a_folder_of_configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


def arrays(path, rate):
    return f"dataset=arrays dataset.path={path}/x.npz optimizer.learning_rate={rate}"


@pytest.mark.parametrize(
    ("line", "plain"),
    [
        (f"+lr=0.1 {RATE}", "optimizer.learning_rate=0.1"),
        (f"+base=0.1 lr=${{base}} {RATE}", "optimizer.learning_rate=0.1"),
        ("+n=3 epochs=${oc.select:n,9}", "epochs=3"),
        ("+sizes=[4,8] epochs=${sizes[1]}", "epochs=8"),
        ("+by={a:2,b:3} +pick=b epochs=${by.${pick}}", "epochs=3"),
        ("+name=first run_dir=runs/${name}", "run_dir=runs/first"),
        ("+model.side=9 model.hidden=[${..side}]", "model.hidden=[9]"),
        ("+strong={flip:true} dataset.augment=${strong}", "dataset.augment.flip=true"),
        ("-cn mine", arrays("/laptop/data", 0.1)),
        ("-cn mine lr=0.2 paths=cluster", arrays("/cluster/data", 0.2)),
        ("-cn mine paths.root=/disk paths.logs=/logs", arrays("/disk/data", 0.1)),
        ("-cn mine dataset.path=/a/x.npz optimizer.learning_rate=1", arrays("/a", 1)),
        ("-cd . experiment=wide width=8", "model.hidden=[8,8] run_dir=/cluster/data/run"),
        ("-cd . +paths=cluster run_dir=${paths.data}", "run_dir=/cluster/data"),
    ],
)
def test_an_own_key_gives_what_its_value_gives(line, plain):
    assert compose(line.split()) == compose(plain.split())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("+lr=0.1", r"Did you mean 'optimizer.learning_rate'\? .* as \$\{lr\}"),
        (f"+lr=0.1 {RATE} +epoch=3", "^Unknown key 'epoch'. Did you mean 'epochs'.$"),
        ("+a=${b} +b=1", "Unknown key 'a'"),
        ("+a=1 run_dir=\\${a}", "Unknown key 'a'"),
        ("+model.droput=1 run_dir=${model}", "Did you mean 'model.dropout'"),
        ("optimizer.momentum=0.5 model.dropout=${optimizer.momentum}", "another optimizer"),
        ("-cn mine lrr=0.2", "Did you mean 'lr'"),
        ("-cn mine lr=0.2 optimizer.learning_rate=1", "Unknown key 'lr'"),
        ("-cn mine +paths.dtaa=/a", "Did you mean 'paths.data'"),
        ("-cn slip", "Did you mean 'paths.data'"),
        ("-cn mine paths=open", "dataset.path needs paths.data. Set it with paths.data="),
        ("-cd . +paths=cluster", "Unknown key 'paths.data'"),
        ("+paths.data=/a run_dir=${pahts.data}", "'pahts.data' not found"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(line, message):
    with pytest.raises(UserError, match=message):
        compose(line.split())


def test_the_saved_config_needs_neither_the_keys_nor_their_files():
    config = compose(["-cn", "mine", "paths=cluster"])
    Path("paths/cluster.yaml").unlink()
    assert config_from_text(config_to_text(config)) == config
    assert config_from_text(config_to_text(config), ["+n=7", "epochs=${n}"]).epochs == 7


@pytest.mark.parametrize(
    ("name", "line", "rates"),
    [
        (None, f"+lr=0.1,0.01 {RATE}", [0.1, 0.01]),
        (None, f"+lr=range(1,3) {RATE} validation.patience=${{lr}}", [1, 2]),
        ("mine", "lr=1,2 paths=laptop,cluster", [1, 1, 2, 2]),
        ("mine", "optimizer.learning_rate=1,${lr}", [1, 0.1]),
    ],
)
def test_a_sweep(name, line, rates):
    loader = Loader(config_name=name)
    overrides = [from_shell(argument, sweeping=True) for argument in line.split()]
    master = loader.compose(overrides, RunMode.MULTIRUN)
    check_keys(master)
    freeze_settings(master)
    jobs = map(JobComposer(loader, master).compose, combinations(sweep_overrides(loader, master)))
    assert [job.optimizer.learning_rate for job in jobs] == rates


def test_own_keys_count_towards_the_limit_on_interpolations():
    keys = [f"+a{n}={f'${{a{n - 1}}}' * 9}" for n in range(1, 13)]
    with pytest.raises(UserError, match="expand past the limit"):
        compose(["+a0=xxxxxxxxxx", *keys, "run_dir=${a12}"])


@pytest.mark.slow
def test_a_sweep_over_an_own_key_trains_and_resumes(gacli):
    job = ("dataset.train_split=train[:64]", "dataset.validation_split=test[:16]", "run_dir=sweep")
    done = gacli("train", "-m", "+lr=0.1,0.01", RATE, *job, "epochs=1")
    assert done.code == 0, done.output
    resumed = gacli("resume", "sweep", "epochs=2")
    assert resumed.code == 0, resumed.output
    for number, rate in enumerate([0.1, 0.01]):
        config = config_from_text(Path(f"sweep/{number}/config.yaml").read_text())
        assert (config.optimizer.learning_rate, config.epochs) == (rate, 2)
        assert json.loads(Path(f"sweep/{number}/result.json").read_text())["status"] == "finished"
