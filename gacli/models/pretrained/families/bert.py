"""BERT, whose body RoBERTa, MPNet and DistilBERT share."""

from collections.abc import Mapping
from typing import ClassVar, Literal, TypeVar

import numpy as np
from keras import layers, ops
from pydantic import Field, PositiveFloat, PositiveInt

from gacli.models.pretrained.attention import attend
from gacli.models.pretrained.encoder import Encoder, EncoderConfig, Texts
from gacli.models.pretrained.family import APPROXIMATE_GELU, HEAD, Activation, Symbol, activate
from gacli.models.spec import dropout
from gacli.structure import GraphBlock

POOLER = "pooler"


class BertConfig(EncoderConfig, frozen=True):
    intermediate_size: PositiveInt = 3072
    type_vocab_size: PositiveInt = 2
    hidden_act: Activation = "gelu"
    layer_norm_eps: PositiveFloat = 1e-12
    hidden_dropout_prob: float = Field(0.1, ge=0, lt=1)
    attention_probs_dropout_prob: float = Field(0.1, ge=0, lt=1)
    classifier_dropout: float | None = Field(None, ge=0, lt=1)
    is_decoder: Literal[False] = False
    position_embedding_type: Literal["absolute"] = "absolute"

    @property
    def head_dropout(self) -> float:
        rate = self.classifier_dropout
        return self.hidden_dropout_prob if rate is None else rate


ConfigT = TypeVar("ConfigT", bound=BertConfig)


class Bert(Encoder[ConfigT]):
    config_class: type = BertConfig
    title, prefix, blocks_name = "Bert", "bert", "encoder.layer"
    names: ClassVar[Mapping[str, str]] = {
        "token_embedding": "embeddings.word_embeddings",
        "position_embedding": "embeddings.position_embeddings",
        "segment_embedding": "embeddings.token_type_embeddings",
        "embedding_norm": "embeddings.LayerNorm",
    }
    block_names: ClassVar[Mapping[str, str]] = {
        "query": "attention.self.query",
        "key": "attention.self.key",
        "value": "attention.self.value",
        "attention_output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "expand": "intermediate.dense",
        "project": "output.dense",
        "output_norm": "output.LayerNorm",
    }
    head_names: ClassVar[Mapping[str, str]] = {POOLER: "bert.pooler.dense", HEAD: "classifier"}
    body_has_pooler = True
    """Whether the family's model without a head has a pooler all the same."""

    @property
    def segments(self) -> int:
        return self.config.type_vocab_size if "segment_embedding" in self.names else 0

    def body(self, texts: Texts) -> tuple[Symbol, list[GraphBlock]]:
        x = self.norm(self.embed(texts), "embedding_norm")
        x = dropout(x, self.config.hidden_dropout_prob, "embedding_dropout")
        bias, blocks = self.distance_bias(texts), []
        for index in range(self.config.num_hidden_layers):
            first_only = texts.is_pooled and index == self.config.num_hidden_layers - 1
            start, x = x, self.block(x, texts.is_real, bias, f"layer{index}", first_only)
            blocks.append(GraphBlock(start, x))
        return x, blocks

    def embed(self, texts: Texts) -> Symbol:
        config = self.config
        x = self.embedding("token_embedding", config.vocab_size)(texts.tokens)
        table = self.embedding("position_embedding", config.max_position_embeddings)
        x += table(self.positions(texts))
        if not self.segments:
            return x
        segments = ops.zeros_like(texts.tokens) if texts.segments is None else texts.segments
        return x + self.embedding("segment_embedding", self.segments)(segments)

    def positions(self, texts: Texts) -> Symbol:
        """Each token's row in the position embedding."""
        return texts.indices

    def distance_bias(self, texts: Texts) -> Symbol | None:
        """What every block adds to its attention scores, in the form that `attend` takes."""
        return None

    def block(
        self, x: Symbol, is_real: Symbol, bias: Symbol | None, name: str, first_only: bool
    ) -> Symbol:
        """With `first_only`, no other token than the first goes on after the attention."""
        config = self.config
        width, per_head = config.hidden_size, (config.num_attention_heads, config.head_size)

        def linear(inputs: Symbol, equation: str, shape: tuple[int, ...], part: str) -> Symbol:
            # The key's bias changes no output, and Adam would magnify the rounding in its gradient.
            bias_axes = None if part == "key" else equation[-len(shape) :]
            options = {"bias_axes": bias_axes, "kernel_initializer": self.initializer()}
            layer = layers.EinsumDense(equation, (None, *shape), name=f"{name}_{part}", **options)
            return layer(inputs)

        query, key, value = (
            linear(x, "btw,whd->bthd", per_head, part) for part in ("query", "key", "value")
        )
        mixed = attend(
            query,
            key,
            value,
            f"{name}_attention",
            scale=config.head_size**-0.5,
            is_real=is_real,
            distance_bias=bias,
            dropout=config.attention_probs_dropout_prob,
        )
        if first_only:
            x, mixed = (ops.expand_dims(one[:, 0], 1) for one in (x, mixed))
        attended = linear(mixed, "bthd,hdw->btw", (width,), "attention_output")
        attended = dropout(attended, self.attention_output_dropout, f"{name}_dropout1")
        x = self.norm(x + attended, f"{name}_attention_norm")

        hidden = linear(x, "btw,wf->btf", (config.intermediate_size,), "expand")
        if config.hidden_act in APPROXIMATE_GELU:
            hidden = activate(hidden, config.hidden_act)
        else:
            hidden = layers.Activation(config.hidden_act, name=f"{name}_activation")(hidden)
        hidden = linear(hidden, "btf,fw->btw", (width,), "project")
        hidden = dropout(hidden, config.hidden_dropout_prob, f"{name}_dropout2")
        return self.norm(x + hidden, f"{name}_output_norm")

    @property
    def attention_output_dropout(self) -> float:
        return self.config.hidden_dropout_prob

    def norm(self, x: Symbol, name: str) -> Symbol:
        return layers.LayerNormalization(epsilon=self.config.layer_norm_eps, name=name)(x)

    def text_features(self, pooled: Symbol, activation: str = "tanh") -> Symbol:
        options = {"kernel_initializer": self.initializer(), "name": POOLER}
        x = layers.Dense(self.config.hidden_size, activation, **options)(pooled)
        return dropout(x, self.config.head_dropout, "head_dropout")

    def token_features(self, states: Symbol) -> Symbol:
        return dropout(states, self.config.head_dropout, "head_dropout")

    def inert_weights(self, has_head: bool) -> dict[str, np.ndarray]:
        width, indices = self.config.hidden_size, range(self.config.num_hidden_layers)
        zeros = np.zeros(width, np.float32)
        weights = {f"{self.module_name(f'layer{index}_key')}.bias": zeros for index in indices}
        if has_head or not self.body_has_pooler:
            return weights
        identity = np.eye(width, dtype=np.float32)
        return weights | {"pooler.dense.weight": identity, "pooler.dense.bias": zeros}


FAMILIES = {"bert": Bert}
