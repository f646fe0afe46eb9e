"""A few bytes of config cannot take unbounded time or memory."""

from pathlib import Path

import psutil
import pytest

from gacli.cluster import capacity, host
from gacli.config.compose import compose
from gacli.runs.config_file import write_config

HUGE = 10**9


def nested(reference, first="xxxxxxxxxx", join="".join, indent="  "):
    """Each of twelve keys repeats the one before nine times."""
    lines = [f"a{n}: {join([reference % (n - 1)] * 9)}" for n in range(1, 13)]
    return "".join(f"{indent}{line}\n" for line in [f"a0: {first}", *lines])


OWN = "model:\n  _target_: my.build\n"


@pytest.mark.parametrize(
    "text",
    [
        OWN + nested("${.a%d}"),
        OWN + nested("${.a%d}", first="''"),
        OWN + nested("${..a%d}", join=str),
        OWN + nested("${oc.select:model.a%d,0}"),
        OWN + f"  a: {'x' * 100_000}\n  b: {'${.a}' * 1000}",
        "model:\n  _target_: ${.a12}\n" + nested("${.a%d}"),
        "hydra:\n  launcher:\n" + nested("${.a%d}", indent="    "),
    ],
    ids=["text", "empty", "lists", "resolver", "wide", "target", "launcher"],
)
def test_interpolations_that_multiply_are_refused(gacli, text):
    Path("mine.yaml").write_text(text)
    answer = gacli("train", "-cn", "mine", "--dry-run")
    assert (answer.code, "expand past the limit" in answer.output) == (2, True), answer.output


def test_many_plain_interpolations_are_followed():
    sizes = f"model.hidden=[{','.join(['${global_batch_size}'] * 200)}]"
    assert compose([sizes]).model.hidden == (256,) * 200


@pytest.fixture
def small_host(monkeypatch):
    monkeypatch.setattr(capacity, "usable_cores", lambda: 2)
    monkeypatch.setattr(capacity, "host_memory", lambda: 8e9)


@pytest.mark.parametrize(
    "line",
    [
        f"strategy=mirrored strategy.devices={HUGE}",
        f"strategy=mirrored strategy.devices=[{HUGE}]",
        f"strategy.workers={HUGE}",
        "strategy.workers=100",
        "strategy.join_timeout_seconds=1e300",
        "-m seed=range(100) sweep.parallel=100",
        f"-m seed=0,1 sweep.parallel={HUGE}",
        f"model.hidden=[8,{HUGE}]",
        f"model=transformer model.layers={HUGE}",
        f"model=resnet model.blocks={HUGE}",
        f"model=cnn model.kernel_size={HUGE}",
        f"dataset.image_size={HUGE}",
        f"dataset.augment.crop_padding={HUGE}",
        f"dataset=tfds dataset.name=a dataset.sequence_length={HUGE}",
        f"global_batch_size={HUGE**2}",
        f"accum_steps={HUGE}",
        f"global_batch_size=null micro_batch_size={HUGE} accum_steps={HUGE}",
        f"-m seed=range({10**400})",
        f"-m seed=sort(float(range({HUGE})))",
    ],
    ids=lambda line: line[:60],
)
def test_an_absurd_size_is_refused(gacli, small_host, line):
    answer = gacli("train", *line.split(), "--dry-run")
    key = line.split()[-1].partition("=")[0]
    assert (answer.code, key in answer.output or "jobs" in answer.output) == (2, True), (
        answer.output
    )


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("strategy.workers=12", "12 training processes"),
        ("-m seed=range(3) strategy.workers=2 sweep.parallel=50", "6 training processes"),
        ("strategy=mirrored strategy.devices=64", "64 logical CPU devices"),
        ("strategy=mirrored strategy.devices=4 global_batch_size=3", "1 of the 4 replicas"),
        ("model.hidden=[100000,100000]", "over 40 GB"),
        ("model=transformer model.width=10000 model.layers=10", "over 48 GB"),
    ],
)
def test_a_layout_that_makes_no_sense_is_pointed_out(gacli, small_host, line, expected):
    answer = gacli("train", *line.split(), "strategy.accelerator=cpu", "--dry-run")
    assert (answer.code, expected in answer.output) == (0, True), answer.output


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/", {"memory.max": 3000}),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 3000}),
        ("0::/job/step", {"job/step/memory.max": 3000, "job/memory.max": 4000}),
        ("5:pids:/\n4:memory:/docker/1\n0::/", {"memory/memory.limit_in_bytes": 3000}),
    ],
    ids=["container", "outer group", "inner group", "version 1"],
)
def test_the_memory_is_the_least_that_a_cgroup_allows(tmp_path, monkeypatch, groups, limits):
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "OWN_CGROUPS", tmp_path / "own")
    assert host.host_memory() == psutil.virtual_memory().total
    for name, content in {"own": groups, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert host.host_memory() == 3000


def test_a_resume_refuses_too_many_workers(gacli, small_host):
    Path("run").mkdir()
    write_config(compose([]), Path("run/config.yaml"))
    answer = gacli("resume", "run", "strategy.workers=100")
    assert (answer.code, "Lower strategy.workers" in answer.output) == (2, True), answer.output


def test_trying_a_cluster_on_a_laptop_gets_no_warning(gacli, small_host):
    for line in ("experiment=mnist_eight_replicas", "strategy.workers=4"):
        assert "Warning" not in gacli("train", line, "--dry-run").output
