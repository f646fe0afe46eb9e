"""The layout of a trained model that only runs, on one device."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras

from gacli.accumulation.micro_batches import Splitter
from gacli.accumulation.patches.fast_layers import fast_layers
from gacli.accumulation.patches.shared_prefixes import SharedPrefixes, causal_stack
from gacli.accumulation.scoring import Scorer
from gacli.accumulation.stages.splitter import StagedSplitter
from gacli.accumulation.stages.store import make_store
from gacli.accumulation.trimming import Trimming
from gacli.assembly.build import Assembly
from gacli.config.batch import BatchPlan, on_one_device
from gacli.config.schema import Config
from gacli.data.base import Padding
from gacli.layout.traced import trace_recipe
from gacli.layout.trimming import choose_trimming
from gacli.stored import in_files


def batches_like_run(
    batch: int, micro_batch_size: int, tokens: int | None, padding: Padding | None
) -> BatchPlan:
    """Micro-batches as large as the run's: of so many examples or, for texts, of so many tokens."""
    if not (tokens and padding):
        return on_one_device(batch, micro_batch_size)
    example_tokens = padding.length * padding.lengths.shape[1]
    whole = on_one_device(batch, batch)
    return replace(whole, micro_batch_tokens=tokens, example_tokens=example_tokens)


def make_scorer(
    config: Config,
    assembly: Assembly,
    metrics: Sequence[keras.Metric],
    batches: BatchPlan,
    accelerator: str,
    result: Mapping[str, Any],
) -> Scorer:
    """`result` is the run's. What the run found to be safe is not probed again."""
    model, data = assembly.model, assembly.data
    model.compile(optimizer=None, loss=assembly.loss)
    traced = trace_recipe(config, model, model, data, batches.micro_batch_size)
    mixes, was_trimmed = bool(traced.loss_scope.mixing), bool(result.get("trim_padding"))
    trimming, _ = choose_trimming(
        config, data, traced.forward, metrics, accelerator, mixes, was_trimmed
    )
    patches = fast_layers(model, accelerator) if config.fast_layers else []
    patches += traced.shared_traces
    # An edited config may have added a metric that reads the logits which sharing leaves out.
    may_share = config.share_prefixes and not assembly.task.whole_logits_reader()
    if may_share and result.get("share_prefixes") and causal_stack(model):
        patches.append(SharedPrefixes(model, assembly.task.texts, jit=False))
    return Scorer(
        forward=traced.forward.with_layout(*patches),
        trace=traced.trace,
        splitter=inference_splitter(config, model, batches, trimming, accelerator),
        metrics=metrics,
        prepare=lambda batch, training: batch._replace(x=data.to_model_input(batch.x)),
    )


def inference_splitter(
    config: Config,
    model: keras.Model,
    batches: BatchPlan,
    trimming: Trimming | None,
    accelerator: str,
) -> Splitter:
    """The loop over micro-batches, which runs in stages if the model is streamed."""
    splitter = Splitter(
        micro_batch_size=batches.micro_batch_size, share_size=batches.share_size, trimming=trimming
    )
    if not in_files(model.variables):
        return splitter
    place = config.activation_store
    if place == "auto":
        place = "device" if accelerator == "cpu" else "host"
    return StagedSplitter.like(splitter, make_store(place, config.activation_dir))
