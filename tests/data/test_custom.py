import itertools
import pickle
import sys
import types

import keras
import numpy as np
import pytest
import tensorflow as tf

from gacli.assembly.build import load_data
from gacli.config.compose import compose
from gacli.errors import UserError

X = np.arange(20.0).reshape(10, 2)
Y = np.arange(10) % 2
PAIRS = list(zip(X, Y, strict=True))


def examples():
    return tf.data.Dataset.from_tensor_slices((X, Y))


class Batches(keras.utils.PyDataset):
    def __init__(self, seed=None):
        super().__init__()
        self.order, self.generator = np.arange(10), seed and np.random.default_rng(seed)
        self.on_epoch_end()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        rows = self.order[3 * index : 3 * index + 3]
        return X[rows], Y[rows]

    def on_epoch_end(self):
        if self.generator:
            self.generator.shuffle(self.order)


def generated(batches, *shapes):
    specs = tuple(tf.TensorSpec(shape) for shape in shapes)
    return tf.data.Dataset.from_generator(batches, output_signature=specs)


@pytest.fixture
def custom(load, monkeypatch):
    def custom(returned, task="classification", **keys):
        module = types.ModuleType("my_data")
        module.make = lambda key=None: returned[key] if key else returned
        monkeypatch.setitem(sys.modules, "my_data", module)
        monkeypatch.setattr(sys, "path", sys.path[:])
        return load("my_data.make", task, **keys)

    return custom


@pytest.mark.parametrize("cache", [True, False])
def test_every_form_gives_the_same_examples(custom, fetch, cache):
    fingerprints = set()
    for split in [
        (X, Y),
        (X.tolist(), Y.tolist()),
        PAIRS,
        examples(),
        examples().batch(3).prefetch(1),
        examples().batch(2, drop_remainder=True),
        examples().batch(3).unbatch(),
        Batches(),
    ]:
        data = custom(split, cache=cache)
        np.testing.assert_equal(fetch(data.train, [3, 0]), (X[[3, 0]], [1, 0], None))
        assert (data.info.classes, data.validation) == (2, None)
        fingerprints.add(data.train.fingerprint)
    assert len(fingerprints) == 1
    assert custom((X + 1, Y)).train.fingerprint not in fingerprints


def test_validation_is_given_or_held_out(custom, fetch):
    for returned in [{"train": PAIRS, "validation": (X[:2], [2, 0])}, ((X, Y), (X[:2], [2, 0]))]:
        data = custom(returned)
        assert (fetch(data.validation)[1].tolist(), data.info.classes) == ([2, 0], 3)
    assert sorted(fetch(custom(PAIRS, validation_fraction=0.4).validation)[1]) == [0, 0, 1, 1]


def test_arguments_nested_inputs_and_weights(custom, fetch):
    split = ({"a": X, "b": Y}, Y * 2.5, Y + 1)
    data = custom({"wanted": split}, "regression", key="wanted", cache=False)
    expected = ({"a": X[[1]], "b": [[1]]}, [[2.5]], [2])
    np.testing.assert_equal(fetch(data.train, [1]), expected)
    with pytest.raises(UserError, match="unexpected keyword argument 'kye'"):
        custom(split, kye=1)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, "the train split is a NoneType"),
        ({"training": PAIRS}, "returned the keys training"),
        ([], "no examples"),
        ((X, Y[:3]), r"differ in length: \[3, 10\]"),
        ([*PAIRS, ([1.0], 0)], r"train\[10\] has .*one shape"),
        ([1, 2], r"train\[0\] is not \(x, y\)"),
        ((X, Y / 2), "task=regression"),
        ({"train": PAIRS, "validation": (X[:, :1], Y)}, "but validation has"),
    ],
)
def test_what_cannot_be_served_is_explained(custom, returned, message):
    with pytest.raises(UserError, match=f"my_data.make.*{message}"):
        custom(returned)


def test_a_dataset_that_cannot_be_read_through_is_refused(custom, monkeypatch):
    class Endless(Batches):
        num_batches = None

    for split in (examples().repeat(), examples().repeat().filter(lambda x, y: y > 0), Endless()):
        with pytest.raises(UserError, match="never ends"):
            custom(split)
    assert custom(examples().repeat().filter(lambda x, y: y > 0).take(7)).train.size == 7
    monkeypatch.setattr("gacli.data.python_splits.MOST_UNCOUNTED_EXAMPLES", 300)
    with pytest.raises(UserError, match="not ended after 300 examples"):
        custom(generated(lambda: itertools.cycle(PAIRS), [2], []))
    widths = tf.data.Dataset.range(1, 5).map(lambda n: (tf.ones([n]), n))
    for split in (widths, widths.padded_batch(2)):
        with pytest.raises(UserError, match="Pad or resize"):
            custom(split)


def test_batches_are_told_from_examples_or_the_user_is_asked(custom):
    windows = tf.data.Dataset.range(12).batch(4, drop_remainder=True)
    data = custom(windows.map(lambda text: (text[:-1], text[1:])), "language_model")
    assert (data.train.size, data.info.input_shape) == (3, (3,))

    either = generated(lambda: [(X[:5], Y[:5]), (X[5:], Y[5:])], [None, 2], [None])
    with pytest.raises(UserError, match=r"dataset\.batched"):
        custom(either)
    assert [custom(either, batched=one).train.size for one in (True, False)] == [10, 2]
    assert custom([(X[:7], Y[:7]), (X[7:], Y[7:])], batched=True).train.size == 10


def test_any_shuffle_gives_the_same_examples_in_one_order(custom, fetch):
    once = examples().shuffle(10, reshuffle_each_iteration=False)
    shuffled = [examples().shuffle(10).batch(4), once, Batches(seed=1), Batches(seed=2)]
    found = [custom(split).train for split in shuffled]
    assert len({split.fingerprint for split in found}) == 1
    x, y, _ = fetch(found[0])
    np.testing.assert_equal((x[x[:, 0].argsort()], y[x[:, 0].argsort()]), (X, Y))
    # Stored runs took the order of the first reading.
    first = tuple(map(np.array, zip(*once.as_numpy_iterator(), strict=True)))
    assert custom(once, legacy_reading=True).train.fingerprint == custom(first).train.fingerprint


def test_labels_and_bytes_follow_the_rules_for_arrays(custom, fetch):
    data = custom(examples().map(lambda x, y: (x, tf.one_hot(y, 3))).batch(4))
    assert (data.info.soft_labels, data.info.classes) == (True, 3)
    np.testing.assert_array_equal(fetch(data.train)[1], np.eye(3, dtype="f")[Y], strict=True)
    stored = custom((X, np.eye(3)[Y]), legacy_reading=True)
    assert fetch(stored.train)[1].dtype == np.int32  # It is part of a stored run's fingerprint.
    assert custom((X.astype(np.uint8), X.astype(int) % 3)).info.vocabulary_size == 20


def test_random_examples_are_refused_and_zero_weights_pointed_out(custom):
    class Noisy:
        generator = np.random.default_rng(0)

        def __len__(self):
            return 10

        def __getitem__(self, index):
            return X[index] + self.generator.normal(), Y[index]

    tf.random.set_seed(0)  # As in a run, where each reading of a dataset repeats its draws.
    assert custom(PAIRS).warnings == custom(examples()).warnings == ()
    noisy = examples().map(lambda x, y: (x + tf.random.normal([], dtype=x.dtype), y))
    dropping = tf.data.Dataset.range(100).shuffle(100).map(lambda n: ([n], n % 2)).take(50)
    for split in (Noisy(), noisy, dropping):
        with pytest.raises(UserError, match=r"each time.*dataset\.augment"):
            custom(split)
    assert "weight is 0" in custom((X, Y, Y * 0)).warnings[0]


def test_it_may_name_its_classes_and_bring_a_test_split(custom, fetch):
    data = custom({"train": PAIRS, "test": (X[:2], [1, 1]), "class_names": ["cat", "dog", "eel"]})
    assert (data.info.classes, data.info.class_names) == (3, ("cat", "dog", "eel"))
    np.testing.assert_equal(fetch(data.test), (X[:2], [1, 1], None))
    for names, message in ((["cat"], "Name every class"), ("ab", "a list of different names")):
        with pytest.raises(UserError, match=message):
            custom({"train": PAIRS, "class_names": names})


def test_a_function_that_takes_a_fold_makes_it_itself(custom, load):
    assert custom(PAIRS, fold=1).validation.size == 2
    sys.modules["my_data"].make = lambda fold: PAIRS[:fold]
    data = load("my_data.make", fold=7)
    assert (data.train.size, data.validation) == (7, None)


def test_a_label_of_255_is_a_class_once_it_has_a_name(custom):
    train = (X, np.where(Y == 1, 255, Y))
    with pytest.raises(UserError, match="class_names"):
        custom(train)
    assert custom({"train": train, "class_names": list(range(256))}).info.classes == 256


def test_a_void_label_is_refused_in_one_of_several_targets(tmp_path):
    path = tmp_path / "data.pkl"
    path.write_bytes(pickle.dumps({"train": (X, {"a": Y, "b": np.where(Y == 1, 255, Y)})}))
    keys = ["dataset._target_=gacli.data.pickled.open_pickled", f"dataset.path={path}"]
    with pytest.raises(UserError, match="label 255 is far above"):
        load_data(compose([*keys, "task=multi_output"]))
    old = load_data(compose([*keys, "task=multi_output", "dataset.legacy_reading=true"]))
    assert old.info.of_output("b").classes == 256
