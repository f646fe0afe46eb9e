from pathlib import Path

import pytest


def listed(gacli, *arguments):
    answer = gacli("train", *arguments, "--dry-run")
    assert answer.code == 0, answer.output
    return [line.split(None, 1)[1] for line in answer.output.splitlines()[1:]]


def test_lists_ranges_and_globs_multiply_with_m_anywhere(gacli):
    assert listed(gacli, "seed=range(2)", "-m", "optimizer=glob(adam*)", "epochs=1") == [
        f"seed={seed} optimizer={name}" for seed in (0, 1) for name in ("adam", "adamw")
    ]


def test_an_experiment_may_hold_a_sweep_and_the_command_line_wins(gacli):
    Path("experiment").mkdir()
    Path("experiment/mine.yaml").write_text(
        "# @package _global_\nhydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n"
        "      optimizer.learning_rate: 1e-2,1e-3\n      seed: range(5)\n"
    )
    assert listed(gacli, "--config-dir", ".", "experiment=mine", "seed=7") == [
        "optimizer.learning_rate=0.01",
        "optimizer.learning_rate=0.001",
    ]


def test_a_configured_sweep_is_not_passed_over_in_silence(gacli):
    Path("mine.yaml").write_text("hydra: {sweeper: {params: {seed: '1,2'}}}")
    assert "Add -m to sweep seed" in gacli("train", "-cn", "mine", "--dry-run").output
    assert listed(gacli, "-cn", "mine", "-m") == ["seed=1", "seed=2"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("optimizer=sgd,adam optimizer.momentum=0.9", "Job 1 (optimizer=adam): optimizer.momentum"),
        ("accumulation=model,none accum_steps=1,2", "Job 3 (accumulation=none accum_steps=2)"),
        ("optimizer=sgd,adan", "Did you mean 'adam'?"),
        ("dataset=arrays dataset.path=a,b", "does not exist"),
        ("seed=range(101) epochs=range(1,101)", "has 10,100 jobs"),
        ("seed=range(1000000000000)", "has 1,000,000,000,000 jobs"),
        ("seed=shuffle(range(1000000000000))", "has 1,000,000,000,000 jobs"),
        ("seed=range(3,3)", "has no values"),
        ("seed=range(1,3,0)", "never ends"),
        ("optimizer=glob(z*)", "has no values"),
        ("model.dropout=interval(0,1)", "gacli search"),
        ("sweep.parallel=1,2", "takes one value"),
        ("seed=0,1 sweep.paralel=2", "Did you mean 'sweep.parallel'?"),
        ("seed=0,1 search.trials=2", "are for `gacli search`"),
        ("seed=0,1 sweep.metric=val_acuracy", "Did you mean 'val_accuracy'?"),
        ("seed=0,1 resume=auto", "needs a run_dir"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_job_starts(gacli, trainer, tmp_path, line, expected):
    answer = gacli("train", "-m", *line.split())
    assert (answer.code, trainer.started, list(tmp_path.iterdir())) == (2, [], [])
    assert expected in answer.output


def test_a_used_folder_is_refused_and_left_as_it_is(gacli, trainer):
    assert gacli("train", "-m", "seed=0,1", "run_dir=s").code == 0
    before = {path: path.read_bytes() for path in Path("s").rglob("*") if path.is_file()}
    for flags in (["-m"], []):
        assert gacli("train", *flags, "seed=2", "run_dir=s").code == 2
    assert gacli("train", "-m", "seed=2", "run_dir=s/0").code == 2
    assert {path: path.read_bytes() for path in Path("s").rglob("*") if path.is_file()} == before
