import sqlite3
from contextlib import closing
from pathlib import Path

import optuna
import pytest

from gacli.config.compose import compose
from gacli.config.metric_names import direction_of
from gacli.launch.job import Outcome
from gacli.runs.config_file import read_config
from tests.sweep.conftest import interrupt_job

RATE = "optimizer.learning_rate"
SPACE = f"{RATE}=tag(log,interval(1e-6,1e2))"


def best(rows):
    finished = [row for row in rows if row["status"] == "finished" and row["val_loss"]]
    return min(finished, key=lambda row: float(row["val_loss"]))


@pytest.mark.slow
def test_halving_finds_the_optimum_in_far_fewer_steps(gacli, trainer, summary):
    line = [SPACE, "epochs=9", "search.trials=16", "search.metric=val_accuracy", "run_dir=a?%b"]
    assert gacli("search", *line).code == 0
    rows = summary("a?%b")
    assert 0.003 < float(best(rows)[RATE]) < 0.03
    assert {(row["status"], row["steps"]) for row in rows} <= {
        *(("pruned", "1"), ("pruned", "3"), ("finished", "9"))
    }
    assert sum(int(row["steps"]) for row in rows) < 16 * 9 / 2
    winner = read_config(Path("a?%b", best(rows)["job"], "config.yaml"))
    assert compose(["--config-dir", "a?%b", "--config-name", "best"]) == winner

    Path("a?%b/study.db").rename("study.db")
    study = optuna.load_study(study_name=None, storage="sqlite:///study.db")
    assert (len(study.trials), study.best_trial.number) == (16, int(best(rows)["job"]))


def test_a_grid_tries_each_combination_once(gacli, trainer, summary):
    line = ["optimizer=sgd,adam", f"{RATE}=0.1,0.01", "seed=range(2)", "search.prune=false"]
    assert gacli("search", *line, "search.sampler=grid", "sweep.parallel=2", "run_dir=s").code == 0
    tried = sorted((row["optimizer"], row[RATE], row["seed"], row["steps"]) for row in summary("s"))
    assert tried == [
        (o, r, s, "10") for o in ("adam", "sgd") for r in ("0.01", "0.1") for s in "01"
    ]


@pytest.mark.slow
def test_a_space_in_yaml_is_sampled_within_its_bounds(gacli, trainer, summary):
    Path("mine.yaml").write_text(
        "search: {sampler: random, trials: 8}\nhydra:\n  sweeper:\n    params:\n"
        "      model.hidden: range(16,65,16)\n      model.dropout: interval(0.1,0.2)\n"
        "      seed: tag(log,int(interval(1,1000)))\n      schedule: choice(cosine,linear)\n"
    )
    assert gacli("search", "-cn", "mine", "run_dir=s").code == 0
    configs = [job.config for job in trainer.started]
    assert len({config.model.dropout for config in configs}) == 8
    assert all(
        0.1 <= config.model.dropout <= 0.2 and 1 <= config.seed <= 1000 for config in configs
    )
    assert {config.model.hidden[0] for config in configs} <= {16, 32, 48, 64}
    assert {config.schedule.name for config in configs} == {"cosine", "linear"}


def test_failed_nan_and_impossible_trials_do_not_end_it(gacli, trainer, summary):
    trainer.before = lambda job, stop: job.config.seed == 1 and Outcome("failed", 1, "It broke.")
    line = [f"{RATE}=0,0.1", "seed=0,1", "accumulation=model,none", "accum_steps=1,2"]
    line += ["search.sampler=random", "search.prune=false", "search.trials=20", "run_dir=s"]
    assert gacli("search", *line).code == 0
    rows = summary("s")
    assert len(rows) == 20
    assert any(row["error"] == "It broke." for row in rows)
    assert any("accumulation=none cannot split" in row["error"] for row in rows)
    assert any(row["status"] == "finished" and not row["val_loss"] for row in rows)
    assert read_config(Path("s/best.yaml")).optimizer.learning_rate == 0.1


def test_a_search_in_which_every_trial_fails_exits_1(gacli, trainer):
    trainer.before = lambda job, stop: Outcome("failed", 1, "It broke.")
    assert gacli("search", SPACE, "search.trials=2").code == 1


@pytest.mark.slow
def test_a_resumed_and_extended_search_equals_an_unbroken_one(gacli, trainer, summary):
    assert gacli("search", SPACE, "search.trials=12", "run_dir=whole").code == 0

    trainer.before = interrupt_job(3)
    assert gacli("search", SPACE, "search.trials=6", "run_dir=broken").code == 130
    trainer.before, trainer.started = lambda job, stop: None, []
    assert gacli("resume", "broken", "search.metric=loss").code == 2
    assert gacli("resume", "broken", "search.trials=12").code == 0
    assert trainer.numbers == list(range(3, 12))
    assert summary("broken") == summary("whole")

    assert gacli("search", SPACE, "search.trials=1", "search.seed=1", "run_dir=other").code == 0
    assert summary("other")[0][RATE] != summary("whole")[0][RATE]


def test_a_search_does_not_go_on_with_an_edited_recipe(gacli, trainer):
    Path("mine.yaml").write_text("model: {hidden: [32]}")
    assert gacli("search", SPACE, "-cn", "mine", "search.trials=1", "run_dir=s").code == 0
    Path("mine.yaml").write_text("model: {hidden: [64]}")
    answer = gacli("resume", "s", "search.trials=2")
    assert (answer.code, trainer.numbers) == (2, [0])
    assert "model.hidden: [32] in the run, [64] now" in answer.output


def test_a_study_of_a_later_format_is_refused(gacli, trainer):
    gacli("search", SPACE, "search.trials=1", "run_dir=s")
    with closing(sqlite3.connect("s/study.db")) as database, database:
        database.execute("UPDATE study_user_attributes SET value_json = '2'")
    answer = gacli("resume", "s", "search.trials=2")
    assert answer.code == 2
    assert "Upgrade gacli" in answer.output


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("epochs=1", "nothing to search"),
        (f"{SPACE} search.metric=val_acuracy", "Did you mean 'val_accuracy'?"),
        (f"{SPACE} search.metric=val_mae", "No job would report 'val_mae'"),
        (f"{SPACE} dataset.validation_fraction=0", "no validation split"),
        (f"{SPACE} search.sampler=grid", "has no list of values"),
        (f"{RATE}=tag(log,interval(0,1))", "ends above 0"),
        (f"{RATE}=tag(lg,interval(0,1))", "the only tag is 'log'"),
        (f"{RATE}=interval(1,0)", "the smaller first"),
        ("model.dropout=interval(0,1.5)", "model.dropout=1.5"),
        (f"{RATE}=loguniform(1e-5,1)", "tag(log,interval(a,b))"),
        (f"{SPACE} +hydra.sweeper.n_trials=3", "see the search.* keys"),
        (f"{SPACE} +hydra.launcher.n_jobs=2", "sweep.parallel"),
        ("seed=0,1 run_dir=runs/${seed}", "cannot follow seed"),
        ("epochs=interval(1,5)", "int(interval("),
        ("model.dropuot=interval(0,0.5)", "Did you mean 'model.dropout'?"),
    ],
)
def test_a_bad_search_is_refused_at_the_start(gacli, trainer, tmp_path, line, expected):
    answer = gacli("search", *line.split())
    assert (answer.code, trainer.started, list(tmp_path.iterdir())) == (2, [], [])
    assert expected in answer.output


def test_the_direction_is_inferred_from_the_name():
    less = [
        "val_loss",
        "mae",
        "val_perplexity",
        "sparse_categorical_crossentropy",
        "false_positives",
    ]
    more = ["val_accuracy", "auc", "val_f1_score", "mean_io_u", "top_k_categorical_accuracy"]
    assert {direction_of(name, "auto", "key") for name in less} == {"min"}
    assert {direction_of(name, "auto", "key") for name in more} == {"max"}
    assert direction_of("loss", "max", "key") == "max"
