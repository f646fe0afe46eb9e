"""What causal language models share: the stack of blocks, and attention.

As under PyTorch's autocast, the embeddings, norms, residuals and softmax stay in float32.
"""

import abc
import math
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self, TypeVar

import keras
from keras import layers, ops
from pydantic import Field, PositiveInt, model_validator

from gacli.compat.deferred import deferring
from gacli.compat.layers import sublayers
from gacli.config.schema.models import HubConfig
from gacli.models.pretrained import heads, sentence
from gacli.models.pretrained.attention import attend
from gacli.models.pretrained.decoder_tokenizer import DecoderTokenizer
from gacli.models.pretrained.family import (
    HEAD,
    Activation,
    BackboneConfig,
    NativeFamily,
    Symbol,
    reshape_tokens,
)
from gacli.models.pretrained.frozen import place_weights
from gacli.models.pretrained.keras_hub import keras_hub_tokenizer
from gacli.models.pretrained.layers import Layers
from gacli.models.pretrained.rope import Rope, rotation_at
from gacli.models.pretrained.weights import StoredWeights
from gacli.models.pretrained.writing import Export
from gacli.models.spec import Problem
from gacli.stored import hold
from gacli.structure import LayerBlock, Structure, declare

# The modules of the last layer of a language model, and of a classifier.
LM_HEAD, SCORE = "lm_head", "score"
EMBEDDER = "embedder"
"""The name of a model that gives vectors."""
# The heads of other tasks, and the masks and frequencies that old files hold beside the weights.
_SPARE = re.compile(r"(lm_head|score)\.weight|.*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")


class DecoderConfig(BackboneConfig, frozen=True):
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    intermediate_size: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    hidden_act: Activation = "silu"
    attention_dropout: float = Field(0, ge=0, lt=1)
    tie_word_embeddings: bool = False
    is_causal: Literal[True] = True

    @model_validator(mode="after")
    def _require_whole_groups_of_heads(self) -> Self:
        if self.num_attention_heads % self.key_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        return self

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def inner_size(self) -> int:
        return self.intermediate_size or 4 * self.hidden_size


@dataclass(frozen=True)
class Block:
    """One block's place in the stack, and what it gets beside the hidden states."""

    index: int
    name: str
    rotation: list[Symbol]
    """The cosines and sines of the positions. It is empty without rotary embeddings."""
    cache: Callable[[Symbol, Symbol, Symbol], Symbol] | None = None
    """In generation, it does the work of `attend`, on the keys and values of past tokens too."""


ConfigT = TypeVar("ConfigT", bound=DecoderConfig)


class Decoder(NativeFamily[ConfigT]):
    """A family of causal language models. Each layer has the name of its module."""

    kind = "decoder"
    uses: ClassVar[tuple[str, ...]] = ("language_model", "classification", "embedding")
    prefix: str
    """What the names of all modules but the head start with, such as `model`."""
    embedding_name: str
    blocks_name: str
    final_norm_name: str

    @abc.abstractmethod
    def block(self, make: Layers, block: Block, x: Symbol) -> Symbol:
        """Apply one block to the hidden states."""

    @abc.abstractmethod
    def norm(self, make: Layers, x: Symbol, name: str) -> Symbol:
        """Apply the family's kind of normalisation."""

    def embed(self, make: Layers, tokens: Symbol, positions: Symbol) -> Symbol:
        """The hidden states that the first block gets."""
        return self._token_embedding(make)(tokens)

    def rope(self, index: int) -> Rope | None:
        """A block's rotary embedding, if it has one."""
        return None

    def window(self, index: int) -> int | None:
        """How many of the last tokens a block attends to, itself included. None is all."""
        return None

    def attention_scale(self, index: int) -> float:
        return self.config.head_size**-0.5

    def attention_cap(self, index: int) -> float | None:
        """The bound that a tanh puts on a block's attention scores, if any."""
        return None

    def design(self, index: int) -> Hashable | None:
        """Equal for blocks that apply the same operations, as `LayerBlock.design` says."""
        attention = self.attention_scale(index), self.attention_cap(index), self.window(index)
        return *attention, self.rope(index) is None

    def attend(
        self, make: Layers, block: Block, query: Symbol, key: Symbol, value: Symbol
    ) -> Symbol:
        """Attention on tensors of batch × tokens × heads × head size. It joins the heads."""
        if block.cache:
            return block.cache(query, key, value)
        attended = attend(
            query,
            key,
            value,
            f"{block.name}.attention",
            scale=self.attention_scale(block.index),
            causal=True,
            window=self.window(block.index),
            soft_cap=self.attention_cap(block.index),
            dropout=self.config.attention_dropout,
        )
        return reshape_tokens(attended, math.prod(attended.shape[2:]))

    def block_name(self, index: int) -> str:
        return f"{self.prefix}.{self.blocks_name}.{index}"

    @property
    def short_text_limit(self) -> int | None:
        """Set if a text of more tokens than this gets other rotations, from its first token on."""
        return None

    def rotation(
        self, rope: Rope | None, positions: Symbol, is_long: Symbol | None = None
    ) -> list[Symbol]:
        """The cosines and sines that `Block.rotation` holds.

        With a `short_text_limit`, `is_long` is a column that says which texts are past it.
        """
        if rope is None:
            return []
        frequencies = rope.frequencies(self.config.head_size, self.config.max_position_embeddings)
        return rotation_at(positions, frequencies, rope.amplitude)

    def final_norm(self, make: Layers, x: Symbol) -> Symbol:
        """From the last block's hidden states to those that the head gets."""
        return self.norm(make, x, f"{self.prefix}.{self.final_norm_name}")

    def logits(self, make: Layers, x: Symbol) -> Symbol:
        """Apply the final norm and the head."""
        x = self.final_norm(make, x)
        if self.config.tie_word_embeddings:
            return self._token_embedding(make)(x, reverse=True)
        options = {"use_bias": False, "kernel_initializer": make.initializer(), "dtype": "float32"}
        return make.layer(layers.Dense, LM_HEAD, self.config.vocab_size, **options)(x)

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self.published_tokenizer(DecoderTokenizer)
        if not isinstance(tokenizer, DecoderTokenizer):
            return keras_hub_tokenizer(self.preset)
        own = sentence.text_options(self.preset).get("max_seq_length") or tokenizer.max_length
        tokenizer.max_length = min(tokenizer.max_length, self.config.max_position_embeddings, own)
        return tokenizer

    @property
    def files(self) -> dict[str, bytes]:
        return super().files | sentence.published_files(self.preset)

    def build(self, config: HubConfig, problem: Problem) -> keras.Model:
        if config.pretrained:
            problem = heads.as_published(problem, self.preset.config)
        self.check_text(problem, self.config.vocab_size, self.config.max_position_embeddings)
        if not (problem.causal or isinstance(self.tokenizer, DecoderTokenizer)):
            raise self.preset.refusal(
                f"it has no tokenizer.json, which task={problem.task} needs",
                "Save its tokenizer again with save_pretrained() in transformers",
            )
        deviation = None if config.pretrained else self.config.initializer_range
        with deferring():
            model = self.network(Layers(deviation=deviation), problem)
        with self.preset.loading():
            if config.pretrained:
                self._load(model, problem)
            place_weights(model, config, problem)
        return model

    def network(self, make: Layers, problem: Problem) -> keras.Model:
        """The model from whole texts to their logits, their vectors or their classes."""
        tokens = keras.Input((None,), dtype=problem.input_dtype, name="inputs")
        x, structure = self.body(make, tokens)
        if problem.causal:
            model = keras.Model(tokens, self.logits(make, x), name="hub")
            head = make.made.get(LM_HEAD) or self._token_embedding(make)
        elif problem.vector_size:
            pipeline, head = self._pipeline(), None
            is_real = self.tokenizer.is_real(tokens, with_end=True)
            vectors = pipeline.vectors(self.final_norm(make, x), is_real)
            model, self.notices = keras.Model(tokens, vectors, name=EMBEDDER), pipeline.notices
        else:
            heads.check_one_label(problem)
            last = sentence.last_token(self.final_norm(make, x), self.tokenizer.is_real(tokens))
            # `transformers` has no bias here, and so nothing to hold the targets' mean.
            outputs = replace(problem, target_mean=0).head(last, use_bias=False)
            model = keras.Model(tokens, outputs, name="hub")
            head = model.get_layer(HEAD)
        return declare(model, replace(structure, head=head))

    def body(self, make: Layers, tokens: Symbol) -> tuple[Symbol, Structure]:
        """The last block's hidden states, and the blocks."""
        # Padding is on the right, so no real token sees it. Its id may be a real token's too.
        positions, is_long = ops.cumsum(ops.ones_like(tokens, dtype="int32"), axis=1) - 1, None
        if limit := self.short_text_limit:
            pad_id = self.tokenizer.pad_id
            is_late = ops.logical_and(positions >= limit, ops.not_equal(tokens, pad_id))
            is_long = ops.any(is_late, axis=1, keepdims=True)
        ropes = list(map(self.rope, range(self.config.num_hidden_layers)))
        rotations = {rope: self.rotation(rope, positions, is_long) for rope in dict.fromkeys(ropes)}
        x = self.embed(make, tokens, positions)
        return self.stack(make, x, [rotations[rope] for rope in ropes])

    def stack(
        self, make: Layers, x: Symbol, rotations: list[list[Symbol]]
    ) -> tuple[Symbol, Structure]:
        """Apply all blocks. Each is a model, since Keras walks a graph by recursion."""
        blocks = []
        for index, rotation in enumerate(rotations):
            inputs = [keras.Input(one.shape[1:], dtype=one.dtype) for one in (x, *rotation)]
            name = self.block_name(index)
            outputs = self.block(make, Block(index, name, inputs[1:]), inputs[0])
            blocks.append(LayerBlock(keras.Model(inputs, outputs, name=name), self.design(index)))
            x = blocks[-1].layer([x, *rotation])
        is_causal = not self.short_text_limit
        return x, Structure(blocks=blocks, ignores_padding=True, is_causal=is_causal)

    def modules(self, model: keras.Model) -> dict[str, keras.Layer]:
        """A model without a head has no prefix before its modules."""
        named = {
            layer.name: layer
            for layer in sublayers(model)
            if layer.name.startswith((f"{self.prefix}.", LM_HEAD))
            and layer.weights
            and not isinstance(layer, keras.Model)
        }
        if model.name == EMBEDDER:
            return {self.plain_name(name): layer for name, layer in named.items()}
        return named | dict(zip([SCORE], self.head_layers(model), strict=False))

    def peft_targets(self, modules: list[str], in_short: list[str]) -> list[str]:
        """PEFT finds experts only by the ends of their names, as in `down_proj`."""
        return modules if any("." in name for name in in_short) else in_short

    def plain_name(self, name: str) -> str:
        """Remove from a tensor's name what differs between the family's files."""
        return name.removeprefix(f"{self.prefix}.")

    def is_spare(self, name: str) -> bool:
        """Whether a stored tensor that the model has no place for changes none of its outputs."""
        return bool(_SPARE.fullmatch(name))

    def export(self, model: keras.Model, problem: Problem) -> Export:
        if problem.causal:
            summary = f"{self.preset.model_type}, with its tokenizer"
            return Export(summary=summary, tensors=self.tensors(model), dropped=["auto_map"])
        # `transformers` finds a text's last token by this id.
        fields = {"pad_token_id": self.tokenizer.pad_id}
        if problem.vector_size:
            export = self.export_embedder(model, problem, self._pipeline(), fields=fields)
        else:
            export = self.export_classifier(model, problem, fields=fields)
        return replace(export, dropped=[*export.dropped, "auto_map"])

    def _pipeline(self) -> sentence.Pipeline:
        """Only a text's last token has seen all of it."""
        pipeline = sentence.Pipeline.of(self.preset, usual_pooling="lasttoken")
        if pipeline.lowers_case:
            raise self.preset.refusal("it sets do_lower_case for a decoder")
        return pipeline

    def _load(self, model: keras.Model, problem: Problem) -> None:
        stored = StoredWeights(self.preset, self.plain_name)
        stored.load(one for one in self.tensors(model) if one.name != f"{SCORE}.weight")
        for layer in self.head_layers(model):
            hold(layer.weights)
            self.notices = heads.keep_head(layer, stored, SCORE, self.preset.config, problem)
        head, embedding = f"{LM_HEAD}.weight", f"{self.embedding_name}.weight"
        if problem.causal and head in stored.unread and not stored.are_equal(head, embedding):
            raise self.preset.refusal(f"it sets tie_word_embeddings, but has another {head}")
        stored.refuse_unread(self.is_spare)

    def _token_embedding(self, make: Layers) -> keras.Layer:
        config, name = self.config, f"{self.prefix}.{self.embedding_name}"
        kind = layers.ReversibleEmbedding if config.tie_word_embeddings else layers.Embedding
        return make.embedding(name, config.vocab_size, config.hidden_size, kind)
