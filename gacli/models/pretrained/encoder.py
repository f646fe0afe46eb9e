"""What text encoders share: BERT's body, and the heads for vectors and for classes."""

import abc
import math
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal, Self, TypeVar

import keras
import numpy as np
from keras import layers, ops
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from gacli.compat.layers import sublayers
from gacli.config.schema.models import HubConfig
from gacli.errors import UserError
from gacli.models.pretrained import sentence
from gacli.models.pretrained.family import (
    APPROXIMATE_GELU,
    Activation,
    BackboneConfig,
    NativeFamily,
    Symbol,
    activate,
    model_types,
)
from gacli.models.pretrained.heads import check_one_label, labels_of, load_head
from gacli.models.pretrained.preset import TOKENIZER, from_hub_extra
from gacli.models.pretrained.tokenizer import FILES, OPTIONS, EncoderTokenizer
from gacli.models.pretrained.weights import StoredWeights
from gacli.models.spec import Problem, dropout
from gacli.structure import GraphBlock, Structure, declare

# Its exponential is 0, and float16 holds it.
MASKED = -1e4
# The layers of a classifier's head: a hidden one on the first token, and the last.
POOLER, HEAD = "pooler", "head"
# The heads of other tasks, and indices that old files hold beside the weights.
_SPARE = re.compile(
    r"(pooler|cls|lm_head|classifier|pre_classifier|qa_outputs|vocab_\w+)\..*"
    r"|embeddings\.(position_ids|token_type_ids)"
)


class EncoderConfig(BackboneConfig, frozen=True):
    intermediate_size: PositiveInt = 3072
    max_position_embeddings: PositiveInt = 512
    hidden_act: Activation = "gelu"
    layer_norm_eps: PositiveFloat = 1e-12
    hidden_dropout_prob: float = Field(0.1, ge=0, lt=1)
    attention_probs_dropout_prob: float = Field(0.1, ge=0, lt=1)
    classifier_dropout: float | None = Field(None, ge=0, lt=1)
    is_decoder: Literal[False] = False
    position_embedding_type: Literal["absolute"] = "absolute"

    @model_validator(mode="after")
    def _require_heads_to_divide_width(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size is not a multiple of num_attention_heads")
        return self

    @property
    def head_dropout(self) -> float:
        rate = self.classifier_dropout
        return self.hidden_dropout_prob if rate is None else rate


ConfigT = TypeVar("ConfigT", bound=EncoderConfig)


class Encoder(NativeFamily[ConfigT]):
    """A family of bidirectional text models, whose body is apart from its head."""

    kind = "encoder"
    prefix: str
    """What a model with a head puts before the names of its body's modules."""
    names: ClassVar[Mapping[str, str]]
    """The module for each layer outside the blocks."""
    blocks_name: str
    block_names: ClassVar[Mapping[str, str]]
    """The module for each layer of a block, within that block."""
    body_pooler: str | None = "pooler.dense"
    """The pooler that the family's model without a head has, if any."""

    @property
    def most_tokens(self) -> int:
        return self.config.max_position_embeddings

    def embed(self, tokens: Symbol, indices: Symbol, not_pad: Symbol) -> Symbol:
        """The sum of a text's embeddings. `not_pad` is 1 for each token but the padding token."""
        config = self.config
        x = self.embedding("token_embedding", config.vocab_size)(tokens)
        table = self.embedding("position_embedding", config.max_position_embeddings)
        return x + table(self.positions(indices, not_pad))

    def positions(self, indices: Symbol, not_pad: Symbol) -> Symbol:
        """Each token's row in the position embedding."""
        return indices

    def attention_bias(self, mask: Symbol, indices: Symbol) -> Symbol:
        """What every block adds to its attention scores. `mask` hides the padding."""
        return mask

    def block(self, x: Symbol, bias: Symbol, name: str) -> Symbol:
        config = self.config
        width, heads, rate = (
            config.hidden_size,
            config.num_attention_heads,
            config.hidden_dropout_prob,
        )
        per_head = (heads, width // heads)

        def linear(inputs: Symbol, equation: str, shape: tuple[int, ...], part: str) -> Symbol:
            # The key's bias changes no output, and Adam would magnify the rounding in its gradient.
            bias_axes = None if part == "key" else equation[-len(shape) :]
            options = {"bias_axes": bias_axes, "kernel_initializer": self.initializer()}
            layer = layers.EinsumDense(equation, (None, *shape), name=f"{name}_{part}", **options)
            return layer(inputs)

        query, key, value = (
            linear(x, "btw,whd->bthd", per_head, part) for part in ("query", "key", "value")
        )
        scores = ops.einsum("bqhd,bkhd->bhqk", query * (1 / math.sqrt(per_head[1])), key) + bias
        attention = dropout(
            ops.softmax(scores), config.attention_probs_dropout_prob, f"{name}_attention_dropout"
        )
        mixed = ops.einsum("bhqk,bkhd->bqhd", attention, value)
        attended = linear(mixed, "bthd,hdw->btw", (width,), "attention_output")
        attended = dropout(attended, self.attention_output_dropout, f"{name}_dropout1")
        x = self.norm(x + attended, f"{name}_attention_norm")

        hidden = linear(x, "btw,wf->btf", (config.intermediate_size,), "expand")
        if config.hidden_act in APPROXIMATE_GELU:
            hidden = activate(hidden, config.hidden_act)
        else:
            hidden = layers.Activation(config.hidden_act, name=f"{name}_activation")(hidden)
        hidden = linear(hidden, "btf,fw->btw", (width,), "project")
        return self.norm(x + dropout(hidden, rate, f"{name}_dropout2"), f"{name}_output_norm")

    @property
    def attention_output_dropout(self) -> float:
        return self.config.hidden_dropout_prob

    @abc.abstractmethod
    def summarize(self, first_token: Symbol) -> Symbol:
        """The features that a classifier's last layer gets."""

    def pooler(self, x: Symbol, activation: str) -> Symbol:
        """The hidden layer of a classifier's head, and the dropout after it."""
        options = {"kernel_initializer": self.initializer(), "name": POOLER}
        x = layers.Dense(self.config.hidden_size, activation, **options)(x)
        return dropout(x, self.config.head_dropout, "head_dropout")

    def embedding(self, name: str, rows: int, width: int | None = None) -> keras.Layer:
        width = width or self.config.hidden_size
        return layers.Embedding(rows, width, self.initializer(), name=name)

    def norm(self, x: Symbol, name: str) -> Symbol:
        return layers.LayerNormalization(epsilon=self.config.layer_norm_eps, name=name)(x)

    def initializer(self) -> keras.Initializer:
        """A new initializer for each layer, since one that is shared repeats its draws."""
        return keras.initializers.RandomNormal(stddev=self.config.initializer_range)

    @cached_property
    def tokenizer(self) -> EncoderTokenizer:
        preset, limit = self.preset, self.most_tokens
        with preset.loading():
            files = preset.read_files(FILES)
            if TOKENIZER not in files:
                files[TOKENIZER] = self._wordpiece()
            tokenizer = EncoderTokenizer(preset.name, files, not preset.kept)
        if tokenizer.count_marks() != 2:
            raise preset.refusal("its tokenizer does not put one token at each end of a text")
        options = sentence.text_options(preset)
        if options.get("do_lower_case"):
            tokenizer.lower_case()
        own = options.get("max_seq_length") or preset.read_json(OPTIONS).get("model_max_length")
        tokenizer.max_length = min(own or limit, limit)
        return tokenizer

    @property
    def files(self) -> dict[str, bytes]:
        return super().files | sentence.published_files(self.preset)

    def build(self, config: HubConfig, problem: Problem) -> keras.Model:
        if problem.causal:
            raise UserError(
                f"'{self.preset.name}' is an encoder, and would see the tokens that it should "
                f"predict. For task={problem.task}, choose a model of one of the types "
                f"{', '.join(model_types('decoder'))}."
            )
        self.refuse_frozen_dtype(config)
        self.check_text(problem, self.config.vocab_size, self.most_tokens)
        model = self._embedder() if problem.vector_size else self._classifier(problem)
        if config.pretrained:
            with self.preset.loading():
                self._load(model, problem)
        return model

    def body(self, tokens: Symbol) -> tuple[Symbol, Symbol, Structure]:
        """The last hidden states, which tokens are real, and the blocks."""
        not_pad = ops.cast(ops.not_equal(tokens, self.tokenizer.pad_id), "int32")
        seen = ops.cumsum(not_pad, axis=1)
        # A text may spell out the padding token, so only what follows its last token is padding.
        is_real = ops.less(seen - not_pad, ops.sum(not_pad, axis=1, keepdims=True))
        indices = ops.cumsum(ops.ones_like(tokens), axis=1) - 1
        x = self.norm(self.embed(tokens, indices, not_pad), "embedding_norm")
        x = dropout(x, self.config.hidden_dropout_prob, "embedding_dropout")
        mask = ops.cast(ops.logical_not(is_real), x.dtype) * MASKED
        bias = self.attention_bias(ops.expand_dims(ops.expand_dims(mask, 1), 1), indices)
        blocks = []
        for index in range(self.config.num_hidden_layers):
            blocks.append(GraphBlock(x, x := self.block(x, bias, f"layer{index}")))
        return x, is_real, Structure(blocks=blocks, ignores_padding=True)

    def modules(self, model: keras.Model) -> dict[str, keras.Layer]:
        return {
            self.module_name(layer.name): layer
            for layer in sublayers(model)
            if layer.weights and (layer.name in self.names or layer.name.startswith("layer"))
        }

    def module_name(self, layer_name: str) -> str:
        name = layer_name.rpartition(".")[2]
        if found := re.fullmatch(r"layer(\d+)_(.*)", name):
            return f"{self.blocks_name}.{found[1]}.{self.block_names[found[2]]}"
        return self.names[name]

    def export(self, model: keras.Model, folder: Path, length: int) -> str:
        if self.names[HEAD] in self.modules(model):
            return super().export(model, folder, length)
        width, size = self.config.hidden_size, model.output_shape[-1]
        # `transformers` expects a pooler and the keys' biases, although no vector depends on them.
        zeros = np.zeros(width, np.float32)
        arrays: dict[str, np.ndarray] = dict.fromkeys(self._key_biases(), zeros)
        if pooler := self.body_pooler:
            arrays[f"{pooler}.weight"] = np.eye(width, dtype=np.float32)
            arrays[f"{pooler}.bias"] = zeros
        arrays |= {tensor.name: tensor.read() for tensor in self.tensors(model)}
        pipeline = sentence.Pipeline.of(self.preset)
        self.write(folder, pipeline.export_files(width, size, length), arrays)
        return (
            f"{self.preset.model_type}, {pipeline.pooling} pooling, texts of up to {length} "
            f"tokens, vectors of {size} numbers"
        )

    def _embedder(self) -> keras.Model:
        tokens, pipeline = _tokens(), sentence.Pipeline.of(self.preset)
        x, is_real, structure = self.body(tokens)
        self.notices = pipeline.notices
        return declare(keras.Model(tokens, pipeline.vectors(x, is_real), name="encoder"), structure)

    def _classifier(self, problem: Problem) -> keras.Model:
        check_one_label(problem)
        x, _, structure = self.body(inner := _tokens())
        # The body is a model of its own, so that one pattern of `model.freeze` freezes it.
        backbone = declare(keras.Model(inner, x[:, 0], name="backbone"), structure)
        features = self.summarize(backbone(tokens := _tokens()))
        return keras.Model(tokens, problem.head(features), name="hub")

    def _load(self, model: keras.Model, problem: Problem) -> None:
        stored, modules = StoredWeights(self.preset, self._plain), self.modules(model)
        pooler, head = self.names[POOLER], self.names[HEAD]
        # A model that was published without a classifier has neither of these, or only the first.
        left_out = (f"{head}.",) if f"{pooler}.weight" in stored else (f"{head}.", f"{pooler}.")
        stored.load(one for one in self.tensors(model) if not one.name.startswith(left_out))
        architectures = self.preset.config.get("architectures") or ["ForSequenceClassification"]
        if head in modules and architectures[0].endswith("ForSequenceClassification"):
            labels = labels_of(self.preset.config)
            self.notices = load_head(modules[head], stored, head, labels, problem)
        if not self.preset.has_begun:
            biases = set(self._key_biases())
            stored.refuse_unread(lambda name: name in biases or _SPARE.fullmatch(name))

    def _key_biases(self) -> list[str]:
        indices = range(self.config.num_hidden_layers)
        return [f"{self.module_name(f'layer{index}_key')}.bias" for index in indices]

    def _plain(self, name: str) -> str:
        """Remove the prefix of a model with a head, and the words of old files for a norm."""
        name = name.removeprefix(f"{self.prefix}.")
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    def _wordpiece(self) -> bytes:
        """Make a tokenizer.json for an older BERT, which has only its list of words."""
        words = self.preset.folder / "vocab.txt"
        if not words.is_file():
            raise self.preset.refusal(
                "it has no tokenizer.json or vocab.txt",
                "Save its tokenizer again with save_pretrained() in transformers",
            )
        return from_hub_extra("tokenizers").BertWordPieceTokenizer(str(words)).to_str().encode()


def _tokens() -> Symbol:
    return keras.Input((None,), dtype="int32", name="inputs")
