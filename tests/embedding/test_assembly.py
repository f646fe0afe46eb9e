"""`task=embedding` with the built-in models on labelled data, and what its config allows."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from gacli.assembly.build import assemble
from gacli.config.compose import compose
from gacli.errors import UserError
from gacli.sweep.plan import check_metric_by_config
from gacli.tasks.contrastive import SupervisedContrastive

PAIRS = ["dataset=pairs", "dataset.path=pairs.csv"]


@pytest.mark.parametrize(
    "keys",
    [
        "dataset=image_folder dataset.path=train model=cnn",
        "dataset=csv dataset.path=train.csv dataset.validation_path=new.csv dataset.label=label",
        "dataset=text dataset.path=train.csv dataset.validation_path=new.csv model=transformer",
    ],
)
def test_a_built_in_model_ends_in_a_unit_vector(tmp_path, monkeypatch, keys):
    monkeypatch.chdir(tmp_path)
    for name, labels in {"train": "ab", "new": "bc"}.items():
        rows = [f"{number},{labels[number % 2]}\n" for number in range(8)]
        (tmp_path / f"{name}.csv").write_text("".join(["text,label\n", *rows]))
    for number in range(8):
        (folder := tmp_path / "train" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 100 + number).save(folder / f"{number}.png")

    parts = assemble(compose([*keys.split(), "task=embedding", "task.dimensions=5"]))
    inputs, labels, _ = parts.data.validation.fetch(tf.range(1, dtype=tf.int64))
    vectors = parts.model(parts.data.to_model_input(inputs))
    assert (vectors.shape, labels.shape) == ((1, 5), (1,))
    assert np.linalg.norm(vectors) == pytest.approx(1)
    assert isinstance(parts.loss, SupervisedContrastive)


def test_a_sweep_ranks_by_retrieval_only_with_validation():
    check_metric_by_config("val_recall@10", [compose([*PAIRS, "validation.metric=val_recall@10"])])
    with pytest.raises(UserError, match="no validation split"):
        check_metric_by_config("val_mrr", [compose([*PAIRS, "dataset.validation_fraction=0"])])
    with pytest.raises(UserError, match="Did you mean 'val_mrr'"):
        check_metric_by_config("mrr", [compose(PAIRS)])


def test_the_scale_is_not_ignored_beside_another_loss():
    with pytest.raises(UserError, match=r"task\.scale belongs to the loss"):
        compose([*PAIRS, "task.scale=5", "task.loss={_target_:keras.losses.Circle}"])
