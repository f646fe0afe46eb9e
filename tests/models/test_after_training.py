"""`gacli evaluate`, `predict` and `export` on real runs, against plain Keras and NumPy."""

import csv
import io
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from gacli.cli import main

CLASSES = ["=cmd()", "dark", "é [b]light"]


def train(folder, *overrides):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(["train", "run_dir=run", "global_batch_size=8", "jit=false", *overrides]) == 0
    return folder / "run"


def served(gacli, run, *options, **inputs):
    """What the run's first export answers."""
    exported = gacli("export", run, "-o", "served", *options)
    assert exported.code == 0, exported.output
    saved = tf.saved_model.load("served/1")
    return saved.signatures["serving_default"](**inputs)


def run_figures(run):
    metrics = json.loads((run / "result.json").read_text())["metrics"]
    return {name: value for name, value in metrics.items() if name.startswith("val_")}


def softmax(logits):
    return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """A mixed-precision run on an image folder, and its validation files, labels and logits."""
    folder = tmp_path_factory.mktemp("images")
    generator = np.random.default_rng(0)
    for part, count in (("train", 7), ("validation", 5)):
        for label, name in enumerate(CLASSES):
            (folder / "data" / part / name).mkdir(parents=True)
            for number in range(count - label):
                pixels = generator.integers(0, 90 + 80 * label, (6, 6), "uint8")
                Image.fromarray(pixels).save(folder / "data" / part / name / f"{number}.png")
    overrides = ["model=cnn", "precision=mixed_bfloat16", "accum_steps=2", "epochs=2"]
    run = train(
        folder, "dataset=image_folder", "dataset.path=data", "dataset.image_size=6", *overrides
    )
    files = sorted((folder / "data/validation").glob("*/*.png"))
    x = np.stack([Image.open(file) for file in files])[..., None].astype("float32") / 255
    labels = np.array([CLASSES.index(file.parent.name) for file in files])
    # Not eagerly: on a CPU with bfloat16 instructions, oneDNN then rounds convolutions otherwise.
    return run, x, labels, keras.saving.load_model(run / "model.keras").predict(x, verbose=0)


def test_evaluate_repeats_the_runs_figures_and_counts_each_class(gacli, images):
    run, _, labels, logits = images
    found = json.loads(gacli("evaluate", run, "--json").output)
    assert found["metrics"] == pytest.approx(run_figures(run), rel=1e-5)
    assert found["baseline"] == json.loads((run / "result.json").read_text())["baseline"]
    assert found["baseline"]["metrics"]["val_accuracy"] == pytest.approx(5 / 12)
    confusion = np.zeros((3, 3), int)
    np.add.at(confusion, (labels, logits.argmax(-1)), 1)
    assert found["confusion_matrix"] == confusion.tolist()
    assert [(row["class"], row["support"]) for row in found["per_class"]] == list(
        zip(CLASSES, (5, 4, 3), strict=True)
    )


def test_evaluate_scores_a_test_split(gacli, images):
    run, _, labels, logits = images
    assert "no test split" in gacli("evaluate", run, "--test").output
    shutil.copytree(next(run.parent.glob("**/validation")), "kept")
    found = json.loads(gacli("evaluate", run, "--test", "dataset.test_path=kept", "--json").output)
    assert found["metrics"]["test_accuracy"] == pytest.approx(np.mean(logits.argmax(-1) == labels))


def test_evaluate_keeps_the_runs_class_numbers_on_other_data(gacli, images, tmp_path):
    run, _, labels, logits = images
    shutil.copytree(run.parent / "data/validation" / CLASSES[2], tmp_path / "new" / CLASSES[2])
    output = gacli("evaluate", run, "dataset.path=new").output
    loss = -np.log(softmax(logits)[labels == 2, 2]).mean()
    assert float(output.split("val_loss ")[1].split()[0]) == pytest.approx(loss, rel=1e-4)
    row = next(line for line in output.splitlines() if line.startswith(f"2 {CLASSES[2]}"))
    counts = np.bincount(logits[labels == 2].argmax(-1), minlength=3)
    assert row.split()[-3:] == list(map(str, counts))


def test_predict_writes_names_and_probabilities_that_stay_text(gacli, images, tmp_path):
    run, _, _, logits = images
    source = run.parent / "data/validation"
    rows = list(csv.DictReader(io.StringIO(gacli("predict", run, source).output)))
    found = [[float(row[f"p({name})"]) for name in CLASSES] for row in rows]
    np.testing.assert_allclose(found, softmax(logits), atol=1e-5)
    guarded = ["'=cmd()", *CLASSES[1:]]
    assert [row["class"] for row in rows] == [guarded[best] for best in logits.argmax(-1)]
    assert not any(cell.startswith("=") for row in rows for cell in row.values())

    assert gacli("predict", run, source / "dark/0.png", "--top=2", "-o", "a/b.jsonl").code == 0
    record = json.loads((tmp_path / "a/b.jsonl").read_text())
    assert [record["class"], record["class_2"]] == [CLASSES[i] for i in np.argsort(-logits[5])[:2]]


def test_predict_writes_the_format_that_the_files_name_promises(gacli, images):
    run, _, _, logits = images
    assert gacli("predict", run, run.parent / "data/validation", "-o", "p.NPY").code == 0
    np.testing.assert_allclose(np.load("p.NPY"), softmax(logits), atol=1e-5)


def test_export_gives_named_inputs_and_float32_outputs(gacli, images):
    run, x, _, logits = images
    (run / "saved_model/7").mkdir(parents=True)
    assert "images: float32 [batch, 6, 6, 1]" in gacli("export", run).output
    assert sorted(path.name for path in (run / "saved_model").iterdir()) == ["7", "8"]
    saved = tf.saved_model.load(run / "saved_model/8")
    outputs = saved.signatures["serving_default"](images=x)
    assert {tensor.dtype for tensor in outputs.values()} == {tf.float32}
    np.testing.assert_allclose(outputs["probabilities"], softmax(logits), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluate", "."], "holds no run"),
        (["evaluate", "RUN", "model=mlp"], "only dataset keys"),
        (["evaluate", "RUN", "dataset.path=absent"], "absent"),
        (["predict", "RUN", "absent.png"], "no file or folder 'absent.png'"),
        (["predict", "RUN", ".", "--temperature=1"], "does not apply"),
        (["predict", "RUN", ".", "--top=0"], "at least 1"),
        (["predict", "RUN", ".", "-o", "p.parquet"], "cannot be written as .parquet"),
        (["predict", "RUN", ".", "--format=npy"], "Name one with --output"),
        (["predict", "RUN", ".", "-o", "."], "would be lost"),
    ],
)
def test_bad_arguments_exit_2(gacli, images, arguments, message):
    finished = gacli(*(images[0] if word == "RUN" else word for word in arguments))
    assert finished.code == 2
    assert message in finished.output


@pytest.mark.slow
def test_a_users_model_loss_metric_and_callback_work_to_the_end(gacli, tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("my_models.py"), tmp_path)
    x = np.random.default_rng(0).normal(size=(30, 4)).astype("float32")
    y = np.arange(30) % 3
    np.savez("data.npz", x_train=x[:19], y_train=y[:19], x_test=x[19:], y_test=y[19:])
    run = train(
        tmp_path,
        *("dataset=arrays", "dataset.path=data.npz", "epochs=2", "strategy=mirrored"),
        *("model._target_=my_models.Subclassed", "+model.regularizer=l2", "optimizer.use_ema=true"),
        "task.loss={_target_:keras.losses.SparseCategoricalCrossentropy,from_logits:true}",
        "task.metrics=[{_target_:keras.metrics.SparseTopKCategoricalAccuracy,k:2,name:top2}]",
        "callbacks=[{_target_:my_models.WriteLogs,path:logs.json}]",
    )
    figures = run_figures(run)
    assert set(figures) == {"val_loss", "val_accuracy", "val_top2"}
    assert json.loads(Path("logs.json").read_text())["val_top2"] == pytest.approx(
        figures["val_top2"]
    )
    monkeypatch.chdir(run)  # away from my_models.py
    found = json.loads(gacli("evaluate", ".", "--json").output)
    assert found["metrics"] == pytest.approx(figures, rel=1e-5)
    top2 = np.argsort(served(gacli, ".", inputs=x[19:])["logits"])[:, 1:]
    assert (top2 == y[19:, None]).any(axis=1).mean() == pytest.approx(figures["val_top2"])


@pytest.mark.slow
def test_the_best_model_of_several_inputs_is_scored_and_exported(gacli, tmp_path):
    shutil.copy(Path(__file__).with_name("my_models.py"), tmp_path)
    own = ["dataset._target_=my_models.sums_that_mislead", "model._target_=my_models.two_inputs"]
    fit = ["task=regression", "optimizer=sgd", "optimizer.learning_rate=0.1", "epochs=3"]
    run = train(tmp_path, *own, *fit)
    # Each step takes the sum of the two weights 40% of the way to 1, and validation wants 0.4.
    found = json.loads(gacli("evaluate", run, "--best", "--json").output)["metrics"]
    assert (found["val_mae"], run_figures(run)["val_mae"]) == pytest.approx((0, 0.384), abs=1e-6)
    outputs = served(gacli, run, "--best", left=tf.ones((1, 1)), right=tf.fill((1, 1), 3.0))
    assert outputs["predictions"].numpy().item() == pytest.approx(0.2 + 0.2 * 3)
    np.savez("new.npz", left=[1, 0], right=[3.0, 5.0], key=["a", "b"])
    rows = json.loads(
        gacli("predict", run, "new.npz", "--best", "--id=key", "--format=json").output
    )
    assert {row["key"]: row["prediction"] for row in rows} == pytest.approx({"a": 0.8, "b": 1.0})


def test_a_table_is_predicted_in_the_targets_own_units(gacli, tmp_path):
    rows = [(size, town) for size in range(20, 60) for town in "ab"]
    prices = [f"{s},{t},{1000 * s + 50_000 * (t == 'b')}" for s, t in rows]
    Path("homes.csv").write_text("\n".join(["Size (m²),town,price", *prices]), "utf-8")
    table = ["dataset=csv", "dataset.path=homes.csv", "dataset.label=price", "task=regression"]
    fit = ["model.hidden=[]", "optimizer.learning_rate=0.1", "schedule=cosine", "epochs=15"]
    run = train(tmp_path, *table, *fit)
    Path("homes.csv").unlink()
    Path("new.csv").write_text("town;Size (m²)\nb;30\na;50\n", "utf-8")
    output = gacli("predict", run, "new.csv").output
    found = [float(row["prediction"]) for row in csv.DictReader(io.StringIO(output))]
    assert found == pytest.approx([80_000, 50_000], rel=0.01)

    assert "would be lost" in gacli("predict", run, "ne*.csv", "-o", "new.csv").output
    assert gacli("predict", run, "ne*.csv").output.count("\n") == 3

    inputs = {"size_m": tf.constant([30, 50], tf.float64), "town": tf.constant(["b", "a"])}
    np.testing.assert_allclose(served(gacli, run, **inputs)["predictions"][:, 0], found, rtol=1e-6)


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    (folder / "text.txt").write_text("one, two.\nred or blué?\n" * 20, "utf-8")
    text = ["dataset=text", "dataset.path=text.txt", "dataset.sequence_length=16"]
    model = ["model=transformer", "model.layers=1", "model.width=32", "task=language_model"]
    return train(folder, *text, *model, "optimizer.learning_rate=0.01", "max_steps=60")


def test_a_language_model_continues_prompts(gacli, language_model):
    run = language_model
    assert gacli("predict", run, "red").output == "red or blué?\n"
    Path("prompts.txt").write_text("on\r\nred o\r\n", "utf-16")
    output = gacli("predict", run, "prompts.txt", "--max-tokens=4", "--format=jsonl").output
    assert [json.loads(line) for line in output.splitlines()] == [
        {"prompt": "on", "continuation": "e, t"},
        {"prompt": "red o", "continuation": "r bl"},
    ]
    found = json.loads(gacli("evaluate", run, "--json").output)["metrics"]
    assert found == pytest.approx(run_figures(run), rel=1e-4)
    assert found["val_perplexity"] == pytest.approx(np.exp(found["val_loss"]), rel=1e-5)


@pytest.mark.slow
def test_sampling_follows_the_seed_and_the_temperature(gacli, language_model):
    def sampled(*options):
        return gacli("predict", language_model, "red", "--max-tokens=12", *options).output

    assert sampled("--temperature=0.01") == "red or blué?\n"
    for narrow in ("--top-k=1", "--top-p=0.001"):
        assert sampled("--temperature=50", narrow) == "red or blué?\n"
    for flags in (["--top-p=0"], ["--top-p=nan"], ["--top-k=0"], ["--top-k=2", "--temperature=0"]):
        assert flags[0].partition("=")[0] in sampled(*flags)
    hot = [sampled("--temperature=50", f"--seed={seed}") for seed in (1, 1, 2)]
    assert hot[0] == hot[1] != hot[2]


def test_an_exported_language_model_gives_the_saved_models_logits(gacli, language_model):
    tokens = np.random.default_rng(0).integers(1, 200, (3, 16), "int32")
    expected = keras.saving.load_model(language_model / "model.keras")(tokens)
    found = served(gacli, language_model, tokens=tokens)["logits"]
    np.testing.assert_allclose(found, expected, atol=1e-5)
