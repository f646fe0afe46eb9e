"""What layout-independent dropout and ghost batch norm cost a conv net, against the stock layers.

    python -m benchmarks.layers

Both sides run in gacli's step, batch 128 as 8 × 16, in alternating rounds.
"""

import contextlib
import statistics
import time
from unittest import mock

import keras
from keras import layers

from gacli.accumulation.patches.random_draws import RandomDraws
from gacli.assembly.build import assemble
from gacli.assembly.optimizer import resolve_learning_rate
from gacli.config.batch import plan_batches
from gacli.config.compose import compose
from gacli.layout.plan import plan_layout
from gacli.strategies import connect
from gacli.training.build_step import build_step, compile_for_fit
from gacli.training.runner import StepRunner

ROUNDS, STEPS = 11, 5


def normalised_cnn(input_shape, classes):
    convolved = [layers.Conv2D(32, 3, use_bias=False), layers.BatchNormalization(), layers.ReLU()]
    head = [layers.MaxPooling2D(), layers.Flatten(), layers.Dense(classes)]
    return keras.Sequential([keras.Input(input_shape), *convolved, *head])


def warm(*overrides, stock_dropout=False, steps=STEPS):
    is_sized = any(key.startswith("global_batch_size=") for key in overrides)
    split = () if is_sized else ("global_batch_size=128", "accum_steps=8")
    config = compose([*overrides, *split, "max_steps=9999"])
    stock = mock.patch.object(RandomDraws, "drawing_for", lambda *_: contextlib.nullcontext())
    dist = connect(config)
    with stock if stock_dropout else contextlib.nullcontext():
        with dist.strategy.scope():
            batches, assembly = plan_batches(config, dist.replicas), assemble(config)
            config, _ = resolve_learning_rate(config, assembly)
            compiled = compile_for_fit(config, assembly, batches)
            layout = plan_layout(config, assembly, compiled, batches, dist)
            step, pipeline, _ = build_step(config, assembly, layout, print)
        runner = StepRunner(layout, step, pipeline, assembly.data.train, print)
        runner.run(range(steps))
    return runner


def seconds(runner):
    start = time.perf_counter()
    runner.run(range(STEPS))
    return time.perf_counter() - start


def main():
    dropping = "model=cnn", "model.dropout=0.25", "jit=false"
    normalising = "model._target_=benchmarks.layers.normalised_cnn", "jit=false"
    pairs = {
        "dropout, `model=cnn`": (warm(*dropping), warm(*dropping, stock_dropout=True)),
        "ghost batch norm, that net with batch norm": (
            warm(*normalising, "batch_norm.mode=ghost"),
            warm(*normalising, "batch_norm.mode=keep"),
        ),
        "ghost batch norm, `model=resnet`": (
            warm("model=resnet"),
            warm("model=resnet", "batch_norm.mode=keep"),
        ),
    }
    print("| Layers | Throughput ÷ stock layers | Range |\n|---|---|---|")
    for name, (exact, stock) in pairs.items():
        ratios = [seconds(stock) / seconds(exact) for _ in range(ROUNDS)]
        print(f"| {name} | {statistics.median(ratios):.2f} | {min(ratios):.2f}–{max(ratios):.2f} |")


if __name__ == "__main__":
    main()
