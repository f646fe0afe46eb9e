"""`task=preference`: direct preference optimisation (DPO).

A reply's reward is beta × how much likelier the model finds it than its reference does.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gacli.accumulation.streaming import streaming
from gacli.attention import in_blocks
from gacli.compat.layers import all_layers, call_model
from gacli.compat.runtime import runs_on_cpu
from gacli.compat.variables import unrecorded
from gacli.config.schema.tasks import IGNORED_LABEL, PreferenceConfig
from gacli.data.base import Data, Examples, Split
from gacli.data.codec import Notify
from gacli.data.targets import Preferences
from gacli.errors import UserError
from gacli.messages import counted
from gacli.models.lora import Lora
from gacli.models.outputs import OutputSpec
from gacli.models.spec import Problem
from gacli.tasks.base import Apply, Guess, Objective, Output
from gacli.tasks.head import Head, classifier_head
from gacli.tasks.language_model import Generator, LanguageModel
from gacli.tasks.logits import TokenCrossEntropy
from gacli.tasks.metrics import TargetMean

# The attribute of the rewards' tensor that holds, for each pair, the largest margin that is a tie.
ROUNDING = "rounding"
# The error in one token's log-probability by compute type, and the relative error in their sum.
TOKEN_ROUNDING = {"float32": 2e-5, "float16": 2**-10, "bfloat16": 2**-7}
SUM_ROUNDING = 2**-21

OWN_DROPOUT = (
    "DPO runs the model without its own dropout, which would be noise in every reward. "
    "lora.dropout still applies."
)


class Preference(LanguageModel):
    """Trains a language model, which then predicts and exports as one."""

    config: PreferenceConfig
    target_codec = Preferences

    def wrap(
        self,
        model: keras.Model,
        problem: Problem,
        outputs: OutputSpec,
        data: Data,
        lora: Lora | None,
    ) -> tuple[keras.Model, OutputSpec, Data]:
        if data.inputs_per_example != 2:
            raise UserError(
                "task=preference needs a chosen and a rejected reply in each example. Use "
                "dataset=preferences, or task=language_model."
            )
        examples = sum(split.size for split in data.splits)
        head = classifier_head(outputs, problem)
        if lora and self.config.reference == "start":
            lora.keep_start()
        rewards = Rewards(model, head, self.config.beta, lora, examples)
        data = replace(data, notices=(*data.notices, *rewards.notices))
        return rewards, OutputSpec((2,)), as_reward_inputs(data)

    def objective(self, outputs: OutputSpec, problem: Problem) -> Objective:
        metrics = [RewardMargin(), RewardAccuracy()]
        return Objective(loss=PreferenceLoss(), metrics=metrics, ignores_padding=True)

    def token_loss(self, model: keras.Model, loss: keras.Loss) -> TokenCrossEntropy | None:
        return model.cross_entropy

    def whole_logits_reader(self) -> str | None:
        return None  # The user's loss and metrics get the rewards.

    def texts(self, inputs: Any, targets: Any) -> tuple[tf.Tensor, tf.Tensor]:
        return super().texts(*as_texts(inputs))

    def prepare(
        self,
        model: keras.Model,
        load_start: Callable[[bool], keras.Model],
        splits: Sequence[Split],
        apply: Apply,
        notify: Notify,
    ) -> None:
        """Fill the table of the reference's log-probabilities, unless LoRA makes it needless."""
        if model.table is None:
            return
        reference = load_start(self.config.reference == "start")
        pairs = counted(sum(split.size for split in splits), "pair")
        notify(f"Scoring {pairs} with the reference model.")
        table = np.zeros(model.table.shape, np.float32)
        spec = tf.TensorSpec([None], tf.int32), tf.TensorSpec([None, 2])

        def score(pairs: dict[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
            with in_blocks(reference), streaming(reference):
                return pairs["row"], model.log_probabilities(reference, pairs)

        for split in splits:
            rows, values = apply(split, score, spec)
            table[rows] = values
        model.table.assign(table)

    def guess(self, output: Output, targets: np.ndarray) -> Guess | None:
        return Guess("no preference", np.zeros(2))


TASK, PREDICTOR = Preference, Generator


def margins(rewards: tf.Tensor) -> tf.Tensor:
    chosen, rejected = tf.unstack(rewards, 2, axis=1)
    return chosen - rejected


class PreferenceLoss(keras.losses.Loss):
    """−log sigmoid(the chosen reply's reward − the rejected reply's)."""

    loss_scope = "example"

    def __init__(self) -> None:
        super().__init__(name="dpo")

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return tf.nn.softplus(-margins(y_pred))


class RewardMargin(TargetMean):
    def __init__(self) -> None:
        super().__init__(name="reward_margin")

    def score(self, targets: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return margins(outputs), tf.ones_like(targets)


class RewardAccuracy(TargetMean):
    """The share of pairs whose chosen reply has the higher reward. A tie counts as half."""

    def __init__(self) -> None:
        super().__init__(name="reward_accuracy")

    def score(self, targets: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        margin = margins(outputs)
        is_tie = tf.abs(margin) <= getattr(outputs, ROUNDING, 0.0)
        return tf.where(is_tie, 0.5, tf.cast(margin > 0, tf.float32)), tf.ones_like(targets)


class Rewards(keras.Model):
    """Maps the inputs of `as_reward_inputs` to the rewards of the chosen and the rejected reply.

    With `lora`, the reference is the model with its starting adapters. Without, the reference's
    log-probabilities are a table, which checkpoints keep and `Preference.prepare` fills.
    """

    def __init__(
        self, model: keras.Model, head: Head, beta: float, lora: Lora | None, examples: int
    ) -> None:
        super().__init__(name="rewards", dtype="float32")
        self.model, self.beta, self.lora = model, beta, lora
        self.cross_entropy = TokenCrossEntropy(head)
        types = {layer.compute_dtype for layer in all_layers(model)}
        if tf.config.experimental.tensor_float_32_execution_enabled() and not runs_on_cpu():
            types.add("float16")  # TF32 has as many digits.
        self._token_rounding = max(TOKEN_ROUNDING.get(dtype, 0) for dtype in types)
        self.table = None
        if lora is None:
            self.table = self.add_weight((examples, 2), "zeros", trainable=False, name="reference")
        self.built = True

    @property
    def notices(self) -> list[str]:
        dropouts = (one for one in all_layers(self.model) if isinstance(one, keras.layers.Dropout))
        is_unused = any(one.rate and not hasattr(one, "random_stream") for one in dropouts)
        return [OWN_DROPOUT] if is_unused else []

    def call(self, pairs: dict[str, tf.Tensor], training: bool = False) -> tf.Tensor:
        if self.lora is None:
            reference = tf.gather(self.table, pairs["row"])
            policy = self.log_probabilities(self.model, pairs)
        else:
            # The scope drops any loss that the reference's layers add.
            with self.lora.as_reference(), keras.StatelessScope(), unrecorded():
                reference = tf.stop_gradient(self.log_probabilities(self.model, pairs))
            with self.lora.setting(drops=bool(training)):
                policy = self.log_probabilities(self.model, pairs)
        rewards = self.beta * (policy - reference)
        setattr(rewards, ROUNDING, self.beta * self._rounding(pairs["targets"], reference))
        return rewards

    def _rounding(self, targets: tf.Tensor, reference: tf.Tensor) -> tf.Tensor:
        """How far rounding alone can move each pair's log-ratios, as between two layouts."""
        tokens = tf.reduce_sum(tf.cast(targets != IGNORED_LABEL, tf.float32), axis=(1, 2))
        of_sums = SUM_ROUNDING * tf.reduce_sum(tf.abs(reference), axis=1)
        return self._token_rounding * tf.sqrt(tokens) + of_sums

    def log_probabilities(self, model: keras.Model, pairs: dict[str, tf.Tensor]) -> tf.Tensor:
        """Each reply's log-probability, summed over its tokens."""
        tokens, targets = as_texts(pairs)
        by_token = self.cross_entropy.by_token(targets, call_model(model, tokens, False))
        return -tf.reshape(tf.reduce_sum(by_token, axis=1), (-1, 2))


def as_texts(pairs: dict[str, tf.Tensor]) -> list[tf.Tensor]:
    """The tokens and the targets, with a row for each reply.

    A pair's texts stay consecutive, so its random draws are the same on every layout.
    """
    length = keras.ops.shape(pairs["tokens"])[-1]
    return [tf.reshape(pairs[key], (-1, length)) for key in ("tokens", "targets")]


def as_reward_inputs(data: Data) -> Data:
    """Make the next tokens inputs, beside each example's row in the table. Targets become 0."""

    def moved(split: Split, first_row: int) -> Split:
        def fetch(indices: tf.Tensor) -> Examples:
            tokens, targets, weights = split.fetch(indices)
            rows = tf.cast(indices + first_row, tf.int32)
            pairs = {"tokens": tokens, "targets": targets, "row": rows}
            return pairs, tf.zeros_like(rows, tf.float32), weights

        padding = split.padding and replace(split.padding, in_targets=False)
        return replace(split, fetch=fetch, padding=padding)

    def to_model_input(pairs: dict[str, Any]) -> dict[str, Any]:
        return pairs | {"tokens": data.to_model_input(pairs["tokens"])}

    return replace(
        data,
        train=moved(data.train, 0),
        validation=data.validation and moved(data.validation, data.train.size),
        test=data.test and moved(data.test, sum(split.size for split in data.splits[:-1])),
        to_model_input=to_model_input,
        inputs_per_example=None,
    )
