"""The loop over a replica's micro-batches, and what XLA gets to see of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import tensorflow as tf

from gacli.accumulation.micro_batch import MicroBatch, Share
from gacli.compat.variables import inside_xla

Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class Splitter:
    micro_batch_size: int
    jit: bool = False
    pad: bool = False
    """Give every micro-batch the same shape, so that XLA can compile the loop as a whole.

    It suits only models, losses and metrics known to ignore the padding. Otherwise a micro-batch
    holds its real examples alone, and XLA compiles the loop's body once for each size.
    """
    inputs_on_host: bool = False
    """The share stays in host memory, and only one micro-batch at a time goes to the device."""

    def compiled(self, function: Callable[[], Result]) -> Result:
        """Run a closure, as one XLA program under `jit`."""
        if not self.jit or inside_xla():  # A nested function would only take longer to trace.
            return function()
        return tf.function(function, jit_compile=True, autograph=False)()

    def whole(self, share: Share, body: Callable[[MicroBatch], Result]) -> Result:
        """Run `body` on a share that is a single, non-empty micro-batch."""
        take = share.padded if self.pad else share.exact
        batch = take(tf.constant(0), self.micro_batch_size)
        return self.compiled(lambda: body(batch))

    def total(
        self,
        share: Share,
        body: Callable[[MicroBatch], tf.Tensor],
        width: int,
        static: bool = False,
    ) -> tf.Tensor:
        """Run `body` on each micro-batch in turn, and sum the float32 vectors that it returns.

        `static` pads the micro-batches in any case, for a body that needs their shapes known.
        """
        take = share.padded if self.pad or static else share.exact
        device = tf.zeros(()).device

        # The loop counts by ones: XLA skips a constant loop whose stride is more than its range.
        iterations = -(-share.examples // self.micro_batch_size)

        def iteration(done: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            batch = take(done * self.micro_batch_size, self.micro_batch_size)
            with self.placed(device):
                values = body(batch) if self.pad else self.compiled(lambda: body(batch))
            return done + 1, total + values

        def loop() -> tf.Tensor:
            with self.placed("CPU:0"):
                return tf.while_loop(
                    lambda done, _: done < iterations,
                    iteration,
                    (tf.constant(0), tf.zeros(width)),
                    # By default ten iterations may be in flight, each with its activations.
                    parallel_iterations=1,
                )[1]

        return self.compiled(loop) if self.pad else loop()

    def placed(self, device: str) -> AbstractContextManager[Any]:
        return tf.device(device) if self.inputs_on_host else nullcontext()
