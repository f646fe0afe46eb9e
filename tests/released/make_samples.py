"""Wrote the folder `0.1.0` beside it, and runs only with that release's code and tests.

    PYTHONPATH=RELEASE:tests/released python tests/released/make_samples.py FOLDER [SAMPLE ...]

Each sample is a run that was interrupted at step 5 of 9, the weights that the same run reaches
uninterrupted, and what evaluate, predict and export gave for its best.keras. The samples up to
`hub_text` were written at commit 33ba6c2, and the others at 7cc1df9.
"""

import json
import lzma
import multiprocessing.forkserver
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import keras
import numpy as np
import observe
import tensorflow_datasets as tfds
from PIL import Image

import gacli
from gacli.cli import main
from gacli.training.trainer import Trainer

COMMON = (
    "global_batch_size=12 accum_steps=3 max_steps=9 validation.every_steps=3 jit=false "
    "checkpoint.every_steps=5"
)
# An absolute path that follows the working folder, so that no file needs editing to move it.
HERE = "/proc/self/cwd"
SALES = f"dataset=table dataset.path={HERE}/data/sales.csv dataset.id=id model.hidden=3"
TABLE = "dataset=csv dataset.path=data/homes.csv dataset.ignore=[id]"
TRANSFORMER = "model=transformer model.layers=1 model.width=4 model.heads=2 model.dropout=0.1"
REVIEWS = "dataset=text dataset.path=data/reviews.jsonl task=classification"
GHOST = "batch_norm.mode=ghost batch_norm.group_size=4"
# Each sample's overrides, and the arguments of `gacli predict`.
SAMPLES = {
    "table_regression": (
        f"{TABLE} dataset.label=price task=regression model.hidden=5 model.dropout=0.2",
        "data/new_homes.csv",
    ),
    "table_classes": (
        f"{TABLE} dataset.label=kind dataset.categorical=[rooms] model.hidden=4 jit=true "
        "optimizer=adamw schedule=cosine schedule.warmup_steps=2",
        "data/new_homes.csv --top 2",
    ),
    "arrays_file": (
        f"dataset=arrays dataset.path=data/points.npz model=file model.path=data/binary.keras "
        f"{GHOST} optimizer=rmsprop accumulation=optimizer",
        "data/points.npz",
    ),
    "bundled_cnn": (
        "dataset.train_split=train[:41] dataset.validation_split=test[:13] dataset.image_size=10 "
        "dataset.augment.flip=true dataset.augment.crop_padding=1 model=cnn model.filters=2 "
        "model.dropout=0.2 optimizer=sgd optimizer.momentum=0.9 optimizer.use_ema=true "
        "optimizer.ema_momentum=0.5",
        "data/shapes/round/0.png",
    ),
    "folder_resnet": (
        "dataset=image_folder dataset.path=data/shapes model=resnet model.filters=[2,3] "
        f"model.dropout=0.1 {GHOST} optimizer=sgd optimizer.global_clipnorm=0.5",
        "data/shapes/square",
    ),
    "tfds_application": (
        "dataset=tfds dataset.path=data/swatches/1.0.0 dataset.image_size=32 model=application "
        "model.name=MobileNetV3Small model.pretrained=false model.freeze=backbone "
        "model.dropout=0.1 batch_norm.mode=freeze optimizer=sgd",
        "data/shapes/square",
    ),
    "language_model": (
        f"dataset=text dataset.path=data/lines.txt dataset.sequence_length=8 {TRANSFORMER}",
        "good --max-tokens 12 --temperature 0.3 --seed 1",
    ),
    "text_classifier": (
        f"{REVIEWS} dataset.sequence_length=16 {TRANSFORMER}",
        "data/new_lines.txt",
    ),
    "own_code": (
        "dataset._target_=data.own.waves model._target_=data.own.build task=regression",
        "data/points.npz",
    ),
    "hub_text": (
        f"{REVIEWS} dataset.sequence_length=6 model=hub model.preset=data/preset optimizer=sgd",
        "data/new_lines.txt",
    ),
    "table_outputs": (
        f"{SALES} dataset.label=[price,kind,tags] task=multi_output dataset.test_fraction=0.15 "
        "task.outputs={tags:{task:multi_label},kind:{weight:2}} task.class_weights=balanced",
        "data/sales.csv",
    ),
    "masks_unet": (
        f"dataset=image_masks dataset.path={HERE}/data/scenes model=unet model.filters=[2,2] "
        f"dataset.augment.flip=true dataset.validation_fraction=0.2 {GHOST} optimizer=sgd",
        "data/scenes/images/0.png",
    ),
    "preferences": (
        f"dataset=preferences dataset.path={HERE}/data/preferences.jsonl dataset.template=plain "
        f"dataset.sequence_length=64 {TRANSFORMER} optimizer=sgd optimizer.learning_rate=1",
        "good --max-tokens 6",
    ),
    # It leaves the learning rate at its default, and its folder's name to resume=auto.
    "hub_chat_lora": (
        f"dataset=chat dataset.path={HERE}/data/chats.jsonl dataset.sequence_length=64 model=hub "
        "model.preset=data/llama lora.rank=2 lora.alpha=32 lora.dropout=0.1 resume=auto",
        "good --max-tokens 6",
    ),
    "hub_pairs": (
        f"dataset=pairs dataset.path={HERE}/data/pairs.jsonl dataset.sequence_length=8 model=hub "
        "model.preset=data/encoder task.learn_scale=true optimizer=sgd",
        "data/new_lines.txt",
    ),
    # `gacli.train` gets its data, which it pickles, and its model.
    "python_inputs": ("task=regression dataset.validation_fraction=0.2", "data/two_inputs.npz"),
}
FOLDS = f"{SALES} dataset.label=kind dataset.ignore=[tags] dataset.folds=2 dataset.fold=0,1 -m"
NOT_KEPT = ("tensorboard", "train.log", "report.html", "layers.json", "*.png", "mistakes.json")
WORDS = ["good", "bad", "dull", "fine", "très", "film"]
OWN_CODE = """\
import keras
import numpy as np


def waves():
    x = np.sin(np.arange(150.0) ** 2).reshape(50, 3)
    y = x[:, :2] * x[:, 1:]
    return {"train": (x[:41], y[:41]), "validation": (x[41:], y[41:])}


def build(input_shape, output_shape):
    hidden = keras.layers.Dense(4, activation="tanh")
    return keras.Sequential([keras.Input(input_shape), hidden, keras.layers.Dense(*output_shape)])
"""


def write_table(data, draw):
    rows = ["Homes sold;;;;;", "id;Size (m²);district;rooms;kind;price"]
    for number in range(47):
        size = draw.uniform(30, 130)
        cell = "" if number % 7 == 3 else f"{size:.1f}".replace(".", ",")
        district, kind = draw.choice(["Nord", "Süd", ""]), draw.choice(["flat", "house", "loft"])
        rows.append(f"h{number};{cell};{district};{draw.integers(1, 5)};{kind};{size * 3:.0f}")
    (data / "homes.csv").write_text("\n".join(rows) + "\n", "cp1252")
    new = "rooms,district,Size (m²),kind,price\n2,Süd,54.5,flat,150\n9,Ost,,loft,300\n"
    (data / "new_homes.csv").write_text(new, "utf-8")


def write_arrays(data, draw):
    x = draw.normal(size=(46, 3)).astype("float32")
    y = (x.sum(axis=1) > 0).astype("int32")
    arrays = {"x_train": x[:41], "y_train": y[:41], "x_test": x[41:], "y_test": y[41:]}
    np.savez(data / "points.npz", w_train=draw.uniform(0, 2, 41), **arrays)
    layers = keras.layers
    hidden = [layers.Dense(4, use_bias=False), layers.BatchNormalization(), layers.Dropout(0.2)]
    model = keras.Sequential([keras.Input((3,)), *hidden, layers.Dense(1, "sigmoid")])
    model.save(data / "binary.keras")
    (data / "own.py").write_text(OWN_CODE)


def write_images(data, draw):
    for name, count in {"round": 13, "square": 5}.items():
        (folder := data / "shapes" / name).mkdir(parents=True)
        for number in range(count):
            pixels = draw.integers(0, 256, (6, 5 + number % 3, 3), np.uint8)
            Image.fromarray(pixels).save(folder / f"{number}.png")

    def split(count):
        for number in range(count):
            pixels = draw.integers(0, 256, (4, 4, 3), np.uint8)
            yield number, {"image": pixels, "label": number % 3}

    class Swatches(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            label = tfds.features.ClassLabel(names=["red", "green", "blue"])
            features = {"image": tfds.features.Image(shape=(4, 4, 3)), "label": label}
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("image", "label"),
            )

        def _split_generators(self, dl_manager):
            return {"train": split(29), "test": split(7)}

        def _generate_examples(self):
            raise NotImplementedError

    Swatches(data_dir=data).download_and_prepare()
    shutil.rmtree(data / "downloads", ignore_errors=True)


def write_texts(data, draw):
    texts = [" ".join(draw.choice(WORDS, draw.integers(1, 6))) for _ in range(45)]
    reviews = [{"text": text, "label": "pos" if "good" in text else "neg"} for text in texts]
    (data / "reviews.jsonl").write_text("".join(json.dumps(one) + "\n" for one in reviews))
    (data / "lines.txt").write_text("\n".join(texts[:20]) + "\n", "utf-8")
    (data / "new_lines.txt").write_text("good film\ntrès bad and dull\n", "utf-8")


def write_preset(data, draw):
    import keras_hub

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    sizes = {"num_layers": 1, "num_heads": 2, "hidden_dim": 4, "intermediate_dim": 4}
    backbone = keras_hub.models.BertBackbone(len(words), max_sequence_length=6, **sizes)
    backbone.save_to_preset(data / "preset")
    keras_hub.tokenizers.BertTokenizer(vocabulary=words).save_to_preset(data / "preset")


def write_sales(data, draw):
    rows = ["id,sold,size,district,tags,kind,price"]
    for number in range(31):
        size, day = draw.uniform(1, 4), f"2020-{draw.integers(1, 13):02}-{draw.integers(1, 29):02}"
        tags = ";".join(sorted(draw.choice(["lift", "yard", "view"], 1 + number % 2, False)))
        district, kind = draw.choice(["Nord", "Süd"]), draw.choice(["flat", "house", "loft"])
        rows.append(
            f"s{number * 37 % 101},{day},{size:.2f},{district},{tags},{kind},{size * 3:.1f}"
        )
    (data / "sales.csv").write_text("\n".join(rows) + "\n", "utf-8")
    np.savez(data / "two_inputs.npz", a=np.eye(2, dtype="float32"), b=np.float32([[1], [-1]]))


def write_scenes(data, draw):
    for kind in ("images", "masks"):
        (data / "scenes" / kind).mkdir(parents=True)
    for number in range(11):
        mask = draw.integers(0, 3, (2, 3), np.uint8).repeat(2, 0).repeat(2, 1)
        Image.fromarray(mask * 90 + number).save(data / f"scenes/images/{number}.png")
        Image.fromarray(mask).save(data / f"scenes/masks/{number}.png")


def write_records(data, draw):
    def text(words=WORDS):
        return " ".join(draw.choice(words, draw.integers(1, 4)))

    def chat():
        return {"messages": [{"role": one, "content": text()} for one in ("user", "assistant")]}

    animals = ["the", "cat", "sat", "on", "a", "mat", "dog", "ran"]
    makers = {
        "chats": chat,
        "preferences": lambda: {"prompt": text(), "chosen": f"{text()}!", "rejected": text()},
        "pairs": lambda: {"anchor": f"{text(animals)} a", "positive": f"a {text(animals)} cat"},
    }
    for name, make in makers.items():
        (data / f"{name}.jsonl").write_text("".join(f"{json.dumps(make())}\n" for _ in range(31)))


def write_published_models(data, draw):
    from tests.embedding import presets
    from tests.hub import tiny_models

    sizes = {"hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1}
    tiny_models.CONFIGS["llama"] |= sizes
    tiny_models.write("llama", data / "llama")
    presets.WIDTH, presets.HIDDEN = 4, 4
    presets.write_tiny(data / "encoder", "bert")


def run_as_a_sample(trainer, run=Trainer.run):
    """Stop at an exact step, as a signal cannot, and make a large network's files compress."""
    stop_at = 99 if trainer._config.dataset.fold == 0 else int(os.environ["STOP_AT"])
    trainer._channel.stop_requested = lambda: trainer._position.step >= stop_at
    if (model := trainer._parts.model).name == "application":
        pattern = np.random.default_rng(0).normal(size=1009)
        backbone = model.get_layer("backbone")
        for kernel in (kernels := [weight for weight in backbone.weights if weight.ndim == 4]):
            fan_in = np.prod(kernel.shape[: 2 if kernel.shape[3] == 1 else 3])
            kernel.assign(np.resize(pattern, kernel.shape) * np.sqrt(2 / fan_in))
        # The signal fades through so many layers, and the outputs must depend on the input.
        features = backbone(np.resize(128 + 50 * pattern, (1, 32, 32, 3)).astype("float32"))
        kernels[-1].assign(kernels[-1] * 0.2 / np.std(features))
    return run(trainer)


def train_from_python(overrides):
    keras.utils.set_random_seed(0)
    inputs = {"a": keras.Input((2,), name="a"), "b": keras.Input((1,), name="b")}
    joined = keras.layers.Concatenate()(list(inputs.values()))
    x = np.sin(np.arange(93, dtype="float32") ** 2).reshape(31, 3)
    data = ({"a": x[:, :2], "b": x[:, 2:]}, x.sum(axis=1))
    with suppress(gacli.Interrupted):
        gacli.train(overrides, keras.Model(inputs, keras.layers.Dense(1)(joined)), data)


def make_run(name, destination):
    overrides, predict = (text.split() for text in SAMPLES[name])
    is_auto = "resume=auto" in overrides
    overrides = [*COMMON.split(), *["optimizer.learning_rate=0.02"] * (not is_auto), *overrides]
    expected = {}
    for folder, stop_at in {"whole": "99", "run": "5"}.items():
        os.environ["STOP_AT"] = stop_at
        if is_auto:
            main(["train", *overrides])
            (written,) = Path("outputs").iterdir()
            expected = {"auto": {"folder": str(written), "overrides": overrides}}
            written.rename(folder)
        elif name == "python_inputs":
            train_from_python([*overrides, f"run_dir={HERE}/{folder}", f"import_dir={HERE}"])
        else:
            main(["train", *overrides, f"run_dir={folder}"])
    run = Path("run")
    assert json.loads((run / "result.json").read_text())["steps"] == 5
    expected |= {
        "training": observe.training(Path("whole")),
        "evaluate": observe.evaluation(run),
        "predict_arguments": predict,
        "predict": observe.predictions(run, predict),
        "export": observe.exported(run),
    }
    keep(run, destination)
    np.save(destination / "weights.npy", observe.weights("whole/model.keras"))
    return expected


def make_folds(destination):
    """The first fold has finished, and the second was interrupted."""
    for folder, stop_at in {"whole": "99", "sweep": "5"}.items():
        os.environ["STOP_AT"] = stop_at
        main(["train", *COMMON.split(), *FOLDS.split(), "checkpoint.keep=1", f"run_dir={folder}"])
    keep(Path("sweep"), destination)
    return observe.folds(Path("whole"))


def keep(folder, destination):
    # These files hold absolute paths, which are to be read from wherever the tests put `data`.
    for file in (*folder.rglob("config.yaml"), *folder.glob("sweep.json")):
        text = file.read_text("utf-8").replace(f"{Path.cwd()}/", "")
        file.write_text(text.replace(str(Path.cwd()), "."), "utf-8")
    shutil.copytree(folder, destination / folder, ignore=shutil.ignore_patterns(*NOT_KEPT))


def compress(folder):
    for file in list(folder.rglob("*")):
        if file.is_file() and file.stat().st_size > 8_000 and file.name != "expected.json":
            Path(f"{file}.xz").write_bytes(lzma.compress(file.read_bytes()))
            file.unlink()


# What writes each group of input files, under the name of one of them.
WRITERS = {
    "homes.csv": write_table,
    "points.npz": write_arrays,
    "shapes": write_images,
    "lines.txt": write_texts,
    "preset": write_preset,
    "sales.csv": write_sales,
    "scenes": write_scenes,
    "chats.jsonl": write_records,
    "llama": write_published_models,
}

if __name__ == "__main__":
    root, names = Path(sys.argv[1]).absolute(), sys.argv[2:] or [*SAMPLES, "table_folds"]
    multiprocessing.set_forkserver_preload(["gacli.launch.process.preload", "make_samples"])
    multiprocessing.forkserver.ensure_running()
    (data := root / "data").mkdir(parents=True, exist_ok=True)
    keras.utils.set_random_seed(0)
    for file, write in WRITERS.items():
        if not (data / file).exists():
            write(data, np.random.default_rng(0))
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            shutil.copytree(data, "data")
            found = make_run(name, root / name) if name in SAMPLES else make_folds(root / name)
            (root / name / "expected.json").write_text(json.dumps(found) + "\n")
            compress(root / name)
else:  # The server that starts each training process imports this file.
    Trainer.run = run_as_a_sample
