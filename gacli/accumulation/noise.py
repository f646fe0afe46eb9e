"""The gradient noise scale (McCandlish et al., 2018), from how far the micro-batches disagree.

Micro-batch m holds a share p of the step's targets, and adds g to the step's gradient G. For M
micro-batches of examples drawn at random, of any sizes, an analysis of variance gives

    (Σ ‖g‖² / p − ‖G‖²) / (M − 1)

as an estimate of the variance of G. The rest of ‖G‖² estimates the true gradient's squared norm.
"""

from collections.abc import Sequence

import tensorflow as tf

from gacli.accumulation.accumulator import Accumulator, Gradient, dense
from gacli.accumulation.collectives import all_sum
from gacli.accumulation.objective import Term
from gacli.accumulation.update import Update
from gacli.compat.variables import as_single_device


class NoiseMeter:
    """Estimates the noise from gradients that it only reads. Create it in the strategy's scope."""

    def __init__(self, update: Update) -> None:
        self._update = update
        self.sums = Accumulator([(3,)])
        """Three running sums: ‖g‖² ÷ targets, the target count, the micro-batch count."""

    def add(self, gradients: Sequence[Gradient], terms: Sequence[Term]) -> None:
        """Count a micro-batch, unless it has no target. The last term is that of `add_loss`."""
        targets = tf.add_n([term.count for term in terms[:-1] or terms])
        per_target = tf.math.divide_no_nan(self._squared_norm(gradients), targets)
        self.sums.add([tf.stack([per_target, targets, tf.sign(targets)])])

    def estimate(self, gradients: Sequence[Gradient]) -> dict[str, tf.Tensor]:
        """`StepReport`'s two fields, given the step's summed gradient. Call it on every replica.

        Both are 0 unless two micro-batches had targets. It must come before the update, which may
        change the loss scale.
        """
        with as_single_device([*self.sums.variables, *self._update.scale_variables]):
            sums, whole = self.sums.read(), self._squared_norm(gradients)
        per_target, targets, micro_batches = tf.unstack(all_sum(sums)[0])
        variance = tf.math.divide_no_nan(per_target * targets - whole, micro_batches - 1)
        parts = {"noise_variance": variance, "noise_signal": whole - variance}
        return {name: tf.where(micro_batches > 1, part, 0.0) for name, part in parts.items()}

    def _squared_norm(self, gradients: Sequence[Gradient]) -> tf.Tensor:
        present = [dense(gradient) for gradient in gradients if gradient is not None]
        return tf.square(tf.linalg.global_norm(present or [0.0]) / self._update.scale)
