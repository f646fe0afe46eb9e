"""`task=preference`: direct preference optimisation (DPO). The model is in `rewards.py`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf

from gacli.config.schema.tasks import PreferenceConfig
from gacli.data.base import Data, Split
from gacli.data.codec import Notify
from gacli.data.targets import Preferences
from gacli.errors import UserError
from gacli.messages import counted
from gacli.models.lora import Lora
from gacli.models.outputs import OutputSpec
from gacli.models.spec import Problem
from gacli.tasks.base import Apply, Guess, Objective, Output
from gacli.tasks.head import classifier_head
from gacli.tasks.language_model import Generator, LanguageModel
from gacli.tasks.logits import TokenCrossEntropy
from gacli.tasks.metrics import TargetMean
from gacli.tasks.rewards import ROUNDING, Rewards, as_reward_inputs


class Preference(LanguageModel):
    """The trained model is a language model, and predicts and exports as one."""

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
        for split in splits:
            rows, values = apply(
                split, lambda x: (x["row"], model.log_probabilities(reference, x)), spec
            )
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
