"""Every operation of the training step and of validation has a GPU kernel for its dtypes.

One without runs on the host, and TensorFlow silently copies its inputs there and back. The CUDA
build registers its kernels whether or not there is a GPU, so these tests only trace.
"""

import contextlib
import functools
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels, op_def_registry
from tensorflow.python.framework.config import disable_op_determinism

from gacli.assembly.build import assemble
from gacli.assembly.optimizer import resolve_learning_rate
from gacli.config.batch import plan_batches
from gacli.config.compose import compose
from gacli.config.schema.tasks import SCHEMAS
from gacli.layout.plan import plan_layout
from gacli.scoring.evaluator import Evaluator
from gacli.strategies.context import DistributedContext
from gacli.training.build_step import build_step, compile_for_fit
from gacli.training.runner import StepRunner
from tests.harness import strategy_of
from tests.hub import tiny_models

pytestmark = pytest.mark.skipif(
    not tf.test.is_built_with_cuda(), reason="needs a CUDA build of TensorFlow"
)

# A small job for each task, on the files of the `data` fixture. A new task adds a line.
JOBS = {
    "classification": "dataset=arrays dataset.path=images.npz model=resnet model.filters=[2] "
    "batch_norm.group_size=2 dataset.augment.flip=true dataset.augment.crop_padding=1",
    "multi_label": "dataset=arrays dataset.path=labels.npz model=mlp task.class_weights=balanced",
    "multi_output": "dataset._target_=tests.recipes.samples.two_targets model=mlp "
    "task.label_smoothing=0.1 task.outputs={kind:{metrics:[macro_f1,auc]}}",
    "regression": "dataset=csv dataset.path=table.csv dataset.label=y model=mlp model.dropout=0.1",
    "language_model": "dataset=text dataset.path=lines.txt dataset.sequence_length=8 "
    "model=transformer model.layers=1 model.width=8 model.dropout=0.1",
    "preference": "dataset=preferences dataset.path=preferences.jsonl dataset.template=plain "
    "dataset.sequence_length=8 model=transformer model.layers=1 model.width=8",
    "embedding": "dataset=pairs dataset.path=pairs.csv dataset.sequence_length=8 model=transformer "
    "model.layers=1 model.width=8 model.dropout=0.1 task.symmetric=true task.learn_scale=true",
    "tagging": "dataset=tagged_text dataset.path=words.conll dataset.sequence_length=8 "
    "model=transformer model.layers=1 model.width=8",
    "segmentation": "dataset=arrays dataset.path=masks.npz model=unet model.filters=[2,2] "
    "dataset.augment.flip=true dataset.augment.crop_padding=1",
}
# The number of replicas, and the keys.
LAYOUTS = {
    "XLA": (1, "accum_steps=2"),
    "no XLA": (1, "accum_steps=2 deterministic=true schedule=step schedule.every_steps=1"),
    "XLA, unpadded, float16, two replicas": (
        2,
        "accum_steps=2 precision=mixed_float16 "
        "task.metrics=[{_target_:tests.training.test_gpu_kernels.own_metric}]",
    ),
    "no XLA, float16, two replicas": (
        2,
        "accum_steps=2 jit=false precision=mixed_float16 accumulation=optimizer "
        "optimizer.global_clipnorm=1 schedule=cosine schedule.warmup_steps=1",
    ),
    "no XLA, bfloat16, unsplit": (
        1,
        "jit=false precision=mixed_bfloat16 schedule=step "
        "optimizer.groups=[{match:kernel,learning_rate_scale:2,weight_decay:0.1}]",
    ),
}
QUICK = ("classification", "no XLA")
SLOWEST = "XLA, unpadded, float16, two replicas"
# One for each kind of step: one pass, two passes, and added summaries.
TASKS_ON_SLOWEST = {"classification", "embedding", "segmentation"}
ON_THE_HOST = {
    "Const(dtype=string)",  # The message of an assertion on shapes, which are on the host too.
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    images = draw.integers(0, 256, (40, 8, 8, 3), np.uint8)
    np.savez(folder / "images.npz", x_train=images, y_train=np.arange(40, dtype=np.uint8) % 3)
    np.savez(folder / "masks.npz", x_train=images[:, :7], y_train=images[:, :7, :, :1] % 3)
    np.savez(folder / "labels.npz", x_train=images, y_train=images[:, 0, :3, 0] % 2)
    rows = [f"{draw.normal()},{'pq'[n % 2]},{draw.normal()}" for n in range(40)]
    (folder / "table.csv").write_text("\n".join(["a,b,y", *rows]))
    replies = '{"prompt": "%d", "chosen": "a", "rejected": "b"}\n'
    (folder / "preferences.jsonl").write_text("".join(replies % n for n in range(40)))
    (folder / "lines.txt").write_text("\n".join(f"line {n}" for n in range(40)))
    graded = [f"a{n},b{n},{n % 3}" for n in range(40)]
    (folder / "graded.csv").write_text("\n".join(["text1,text2,score", *graded]))
    (folder / "words.conll").write_text("\n".join(f"a O\n{n} B-N\n" for n in range(40)))
    triplets = [f"a{n},p{n},n{n}" for n in range(40)]
    (folder / "pairs.csv").write_text("\n".join(["anchor,positive,negative", *triplets]))
    return folder


@pytest.fixture(scope="module", autouse=True)
def xla_kernels():
    """XLA registers its kernels when it first compiles."""
    tf.function(lambda x: x + x, jit_compile=True)(tf.ones(1))


@functools.cache
def registered(op):
    return kernels.get_registered_kernels_for_op(op).kernel


def dtypes_of(node):
    """The value of each of the node's type attributes, as a list."""
    found = {}
    for attr in op_def_registry.get(node.op).attr:
        value = node.attr.get(attr.name, attr.default_value)
        if attr.type in ("type", "list(type)"):
            found[attr.name] = [value.type] if attr.type == "type" else list(value.list.type)
    return found


def has_kernel(node, devices):
    dtypes = dtypes_of(node)
    return any(
        kernel.device_type in devices
        and all(
            set(dtypes.get(rule.name, ())) <= set(rule.allowed_values.list.type)
            for rule in kernel.constraint
        )
        for kernel in registered(node.op)
    )


def live_nodes(definition):
    """TensorFlow prunes the nodes on which no result and no side effect depends."""
    nodes = {node.name: node for node in definition.node_def}
    wanted, live = [*definition.ret.values(), *definition.control_ret.values()], {}
    while wanted:
        name = wanted.pop().lstrip("^").partition(":")[0]
        if name in nodes and name not in live:
            live[name] = nodes[name]
            wanted += nodes[name].input
    return live.values()


def without_gpu_kernel(function):
    """Such as `GatherV2(Tparams=uint8, …)`, for a concrete function and all that it calls."""
    library = {each.signature.name: each for each in function.graph.as_graph_def().library.function}

    def is_compiled(definition):
        return "_XlaMustCompile" in definition.attr and definition.attr["_XlaMustCompile"].b

    def search(definition, in_xla):
        in_xla = in_xla or is_compiled(definition)
        for node in live_nodes(definition):
            for value in node.attr.values():
                for called in (value.func, *value.list.func):
                    if called.name:
                        yield from search(library[called.name], in_xla or is_compiled(node))
            if not has_kernel(node, ("XLA_GPU_JIT",) if in_xla else ("GPU", "DEFAULT")):
                dtypes = ", ".join(
                    f"{name}={'/'.join(tf.as_dtype(dtype).name for dtype in values)}"
                    for name, values in dtypes_of(node).items()
                )
                yield f"{node.op}({dtypes}){' under XLA' * in_xla}"

    return set(search(function.function_def, in_xla=False)) - ON_THE_HOST


@mock.patch("gacli.compat.onednn.takes_products", lambda: False)
def trace(config, replicas, xla):
    """The graphs of the step and of validation, built by the rules for a GPU."""
    devices = tuple(f"CPU:{n}" for n in range(replicas))
    dist = DistributedContext(strategy=strategy_of(replicas), accelerator="gpu", devices=devices)
    plan = plan_batches(config, replicas)
    keras.config.set_dtype_policy(config.precision)
    if config.deterministic:
        tf.config.experimental.enable_op_determinism()
    try:
        with dist.strategy.scope():
            parts = assemble(config)
            config, _ = resolve_learning_rate(config, parts)
            layout = plan_layout(config, parts, compile_for_fit(config, parts, plan), plan, dist)
            step, pipeline, _ = build_step(config, parts, layout, print)
        assert layout.jit == xla
        runner = StepRunner(layout, step, pipeline, parts.data.train, print)
        with mock.patch.object(runner, "_call_graph"):
            runner._compile(0, 1)
        block, bound = next(pipeline.blocks()), tf.constant(0)
        split = parts.data.validation
        keeps_outputs = bool(parts.score_whole_set)
        validation = Evaluator(parts, step.scorer, plan, dist).scoring_pass(split, keeps_outputs)
        with contextlib.closing(validation):
            return (
                runner._graph.get_concrete_function(block, bound, bound),
                validation.graph.get_concrete_function(next(validation.blocks), None),
            )
    finally:
        keras.config.set_dtype_policy("float32")
        disable_op_determinism()


def host_operations(job, layout):
    replicas, keys = LAYOUTS[layout]
    common = "global_batch_size=8 max_steps=4 dataset.validation_fraction=0.2"
    config = compose(f"{common} {job} {keys}".split())
    step, validation = trace(config, replicas, xla=layout.startswith("XLA"))
    return without_gpu_kernel(step) | without_gpu_kernel(validation)


def own_metric(y_true, y_pred):
    """gacli does not pad for a metric that it does not know."""
    return tf.reduce_mean(y_pred, axis=-1)


@pytest.mark.parametrize(
    ("task", "layout"),
    [
        pytest.param(task, layout, marks=[] if (task, layout) == QUICK else pytest.mark.slow)
        for task in sorted(SCHEMAS.keys() | JOBS.keys())
        for layout in LAYOUTS
        if layout != SLOWEST or task in TASKS_ON_SLOWEST
    ],
)
def test_the_step_and_validation_stay_on_the_gpu(data, monkeypatch, task, layout):
    assert task in JOBS, f"Add a job for task={task} to JOBS."
    monkeypatch.chdir(data)
    assert host_operations(f"task={task} {JOBS[task]}", layout) == set()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["XLA", "no XLA, float16, two replicas"])
@pytest.mark.parametrize("task", ["language_model", "preference"])
def test_lora_stays_on_the_gpu(data, monkeypatch, task, layout):
    monkeypatch.chdir(data)
    job = f"task={task} {JOBS[task]} lora.rank=2 lora.dropout=0.1"
    assert host_operations(job, layout) == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "layout"), [("language_model", "XLA"), ("preference", "no XLA, bfloat16, unsplit")]
)
def test_chunked_logits_stay_on_the_gpu(data, monkeypatch, task, layout):
    monkeypatch.chdir(data)
    assert host_operations(f"task={task} {JOBS[task]} loss_chunk_tokens=4", layout) == set()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["XLA", "no XLA, bfloat16, unsplit"])
def test_attention_in_blocks_and_a_step_in_parts_stay_on_the_gpu(data, monkeypatch, layout):
    monkeypatch.chdir(data)
    monkeypatch.setattr("gacli.layout.xla._MANY_BLOCKS", 2)
    monkeypatch.setattr("gacli.attention.layers.block_size", lambda: 4)
    job = f"task=language_model {JOBS['language_model']} model.layers=2"
    assert host_operations(job, layout) == set()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["XLA", "no XLA"])
def test_shared_prefixes_stay_on_the_gpu(data, monkeypatch, tmp_path, layout):
    monkeypatch.chdir(data)
    monkeypatch.setattr("gacli.layout.xla._MANY_BLOCKS", 2)
    job = f"model=hub model.preset={tiny_models.write('llama', tmp_path)} lora.rank=2"
    job += " dataset=preferences dataset.path=preferences.jsonl share_prefixes=true"
    job += " dataset.sequence_length=64"
    assert host_operations(job, layout) == set()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["XLA", "no XLA, float16, two replicas"])
def test_a_loss_over_the_whole_batch_stays_on_the_gpu(data, monkeypatch, layout):
    monkeypatch.chdir(data)
    loss = "task.loss={_target_:keras.losses.Huber} task.loss_scope=batch"
    assert host_operations(f"task=regression {JOBS['regression']} {loss}", layout) == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "layout"), [("segmentation", "XLA"), ("classification", "no XLA")]
)
def test_every_augmentation_stays_on_the_gpu(data, monkeypatch, task, layout):
    monkeypatch.chdir(data)
    keys = "resized_crop=true rotation=9 color_jitter=0.1 erasing=0.5 cutmix=1"
    keys += " mixup=1 hue=0.1" if task == "classification" else ""
    job = " ".join([f"task={task} {JOBS[task]}", *(f"dataset.augment.{k}" for k in keys.split())])
    assert host_operations(job, layout) == set()


@pytest.mark.parametrize(
    ("dtype", "jit", "expected"),
    [
        (tf.uint8, False, {"GatherV2(Tparams=uint8, Tindices=int32, Taxis=int32)"}),
        (tf.uint8, True, set()),
        (tf.float32, False, set()),
    ],
)
def test_a_gather_of_bytes_is_found_inside_a_loop_but_not_under_xla(dtype, jit, expected):
    gather = tf.function(lambda rows: tf.gather(rows, [1, 0]), jit_compile=jit)

    @tf.function(autograph=False)
    def loop(rows):
        return tf.while_loop(lambda _: True, lambda rows: [gather(rows)], [rows])

    assert without_gpu_kernel(loop.get_concrete_function(tf.TensorSpec([2], dtype))) == expected


def test_an_operation_that_xla_lacks_is_found():
    median = tf.function(lambda x: tf.numpy_function(np.median, [x], tf.float32), jit_compile=True)
    found = without_gpu_kernel(median.get_concrete_function(tf.TensorSpec([3])))
    assert found == {"PyFunc(Tin=float32, Tout=float32) under XLA"}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["XLA", "no XLA, float16, two replicas"])
def test_the_stages_of_batch_norm_stay_on_the_gpu(data, monkeypatch, layout):
    monkeypatch.chdir(data)
    job = "dataset=arrays dataset.path=images.npz model=resnet model.filters=[2]"
    assert host_operations(f"{job} batch_norm.mode=batch", layout) == set()


@pytest.mark.slow
def test_graded_pairs_stay_on_the_gpu(data, monkeypatch):
    monkeypatch.chdir(data)
    job = "dataset=pairs dataset.path=graded.csv dataset.sequence_length=8 model=transformer "
    job += "model.layers=1 model.width=8 task.matryoshka=4"
    assert host_operations(job, "no XLA") == set()
