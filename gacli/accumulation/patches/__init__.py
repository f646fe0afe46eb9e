"""Changes to a model's layers that last for one pass, so that the model saves as stock Keras.

`Forward` applies one ordered list of them. The recipe's come first: `RandomDraws`, then those for
batch norm. The layout's follow: `WholeBatchNorm`, `FlatProducts`, `ThinConvolutions`,
`BlockedAttention`, `SharedTraces`, `SharedPrefixes` and `Recompute`.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import keras
import tensorflow as tf

from gacli.accumulation.micro_batches import MicroBatch


class Patch(Protocol):
    def applied(self, state: "PassState") -> AbstractContextManager[None]:
        """Change the layers within the block, for the pass that `state` describes."""


@dataclass(frozen=True, kw_only=True)
class PassState:
    """What the patches share during one micro-batch's pass through the model."""

    batch: MicroBatch
    training: bool
    patches: Sequence[Patch]
    draws: Counter[str] = field(default_factory=Counter)
    """How often each random layer has drawn so far."""
    statistics: dict[int, tf.Tensor] = field(default_factory=dict)
    """The sums for each ghost layer's moving statistics, by the layer's index."""
    block_arguments: dict[keras.Layer, Any] = field(default_factory=dict)
    """Tensors that patches use inside a block. A shared trace puts its own in their place."""

    @contextmanager
    def patched(self) -> Iterator[None]:
        with ExitStack() as stack:
            for patch in self.patches:
                stack.enter_context(patch.applied(self))
            yield
