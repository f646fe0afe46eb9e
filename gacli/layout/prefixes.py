"""`share_prefixes`: whether a run may compute its texts' common openings once, and gains by it."""

import numpy as np
import tensorflow as tf

from gacli.accumulation.patches.shared_prefixes import SharedPrefixes, Texts, causal_stack, packings
from gacli.assembly.build import Assembly
from gacli.config.schema import Config
from gacli.data.base import Split
from gacli.errors import UserError
from gacli.layout.traced import TracedModel
from gacli.layout.xla import compiles_in_parts
from gacli.pipeline.cutting import Cutter
from gacli.pipeline.example_order import ExampleOrder

# Moving tokens around attention takes a little time, and XLA has more shapes to compile.
LEAST_SAVING, LEAST_SAVING_UNDER_XLA = 0.05, 0.2
SAMPLED_MICRO_BATCHES = 8


def choose_sharing(
    config: Config,
    assembly: Assembly,
    traced: TracedModel,
    accelerator: str,
    jit: bool,
    cutter: Cutter | None,
    order: ExampleOrder,
) -> SharedPrefixes | None:
    """`auto` shares where the first step's trimmed micro-batches show a saving."""
    if config.share_prefixes is False:
        return None
    if reason := _obstacle(config, assembly, traced, accelerator, jit):
        if config.share_prefixes is True:
            raise UserError(f"share_prefixes=true cannot be used: {reason}. Set it to auto.")
        return None
    texts, least = assembly.task.texts, LEAST_SAVING_UNDER_XLA if jit else LEAST_SAVING
    if config.share_prefixes == "auto" and not (
        cutter and _saving(texts, assembly.data.train, cutter, order, jit) >= least
    ):
        return None
    return SharedPrefixes(assembly.model, texts, jit)


def _obstacle(
    config: Config, assembly: Assembly, traced: TracedModel, accelerator: str, jit: bool
) -> str | None:
    if not (assembly.problem.causal and causal_stack(assembly.model)):
        return (
            "it needs a language model from model=hub, in which a token's states depend only on "
            "the tokens up to it"
        )
    if reader := assembly.task.whole_logits_reader():
        return f"{reader} may read the logits of tokens that have no target"
    if traced.forward.balance:
        return "the balance loss counts every token of every text"
    if traced.trace.draws:
        return "dropout gives a token other states in each text"
    if jit and not (config.fast_layers and compiles_in_parts(assembly.model, accelerator)):
        return "XLA compiles this model's step as one program, for which the shapes must be fixed"
    return None


def _saving(texts: Texts, split: Split, cutter: Cutter, order: ExampleOrder, jit: bool) -> float:
    """The share of the tokens that the blocks would be spared."""
    share = cutter.shares(order, 0)[0]
    examples = order.at(0, share.positions)[share.order]
    parts = np.split(examples, np.cumsum([shape.rows for shape in share.shapes])[:-1])
    every = -(-len(parts) // SAMPLED_MICRO_BATCHES)
    kept = 0
    for indices, shape in zip(parts[::every], share.shapes[::every], strict=True):
        x, y, _ = split.fetch(tf.constant(indices, tf.int64))
        tokens, has_target = (part[:, : shape.length] for part in texts(x, y))
        kept += int(tf.size(packings(tokens, has_target, jit)[0].kept))
    return 1 - kept / cutter.tokens(share.shapes[::every])
