"""One timed run of PyTorch Lightning. Takes the arguments of `main` as JSON, and prints JSON."""

import json
import sys
import time

import numpy as np
import pytorch_lightning as lightning
import torch
from torch import nn

from benchmarks.speed import workloads
from benchmarks.speed.workloads import ACCUM_STEPS, BATCH, CLASSES, TOKENS, WIDTH


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(workloads.WORDS, WIDTH)
        self.positions = nn.Parameter(0.03 * torch.randn(TOKENS, WIDTH))
        block = nn.TransformerEncoderLayer(
            WIDTH, workloads.HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
        )
        block.self_attn = nn.MultiheadAttention(
            WIDTH, workloads.HEADS, bias=False, batch_first=True
        )
        self.blocks = nn.TransformerEncoder(
            block, workloads.LAYERS, nn.LayerNorm(WIDTH), enable_nested_tensor=False
        )
        self.head = nn.Linear(WIDTH, CLASSES)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(TOKENS))

    def forward(self, tokens):
        x = self.blocks(self.embedding(tokens) + self.positions, self.mask, is_causal=True)
        return self.head(x.mean(dim=1))


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, CLASSES))


def cnn():
    convolution = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2))
    return nn.Sequential(convolution, nn.Flatten(), nn.Linear(32 * 13 * 13, CLASSES))


MODELS = {"mlp": mlp, "cnn": cnn, "transformer": Transformer}


class Classifier(lightning.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network
        self.correct = 0

    def training_step(self, batch):
        inputs, labels = batch
        logits = self.network(inputs)
        self.correct += (logits.argmax(dim=1) == labels).sum()
        return nn.functional.cross_entropy(logits, labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Stopwatch(lightning.Callback):
    """Notes when each update ends, and stops after `seconds` of warm ones."""

    def __init__(self, seconds):
        self.seconds = seconds
        self.marks = []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if (index + 1) % ACCUM_STEPS == 0:
            self.marks.append(time.perf_counter())
            trainer.should_stop = self.marks[-1] - self.marks[0] > self.seconds


def shuffled_batches(arrays):
    """Endless epochs, gathered from memory: a DataLoader would fetch examples one by one."""
    inputs, labels = torch.from_numpy(arrays["x_train"]), torch.from_numpy(arrays["y_train"]).long()
    while True:
        for indices in torch.randperm(len(labels)).view(-1, BATCH // ACCUM_STEPS):
            x = inputs[indices]
            yield x.view(-1, 1, 28, 28) / 255 if x.dtype == torch.uint8 else x, labels[indices]


def main(workload, data, seconds):
    # As TensorFlow does. Adam's moments for dead units would otherwise slow every step.
    torch.set_flush_denormal(True)
    stopwatch = Stopwatch(seconds)
    trainer = lightning.Trainer(
        accumulate_grad_batches=ACCUM_STEPS,
        devices=1,
        max_epochs=1,
        callbacks=[stopwatch],
        barebones=True,
    )
    start = time.perf_counter()
    trainer.fit(Classifier(MODELS[workload]()), shuffled_batches(np.load(data)))
    first, *_, last = stopwatch.marks
    step_seconds = (last - first) / (len(stopwatch.marks) - 1)
    return {
        "examples_per_second": BATCH / step_seconds,
        "compile_seconds": max(first - start - step_seconds, 0),
        "device": "cpu" if trainer.strategy.root_device.type == "cpu" else "gpu",
        "options": {},
    }


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))
