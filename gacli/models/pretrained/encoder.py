"""What text encoders share: the tokenizer, and the heads that go on any family's body."""

import abc
import re
from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar, NamedTuple, Self, TypeVar

import keras
import numpy as np
import tokenizers
from keras import layers, ops
from pydantic import PositiveInt, model_validator

from gacli.compat.layers import sublayers
from gacli.config.schema.models import HubConfig
from gacli.errors import UserError
from gacli.models.pretrained import heads, sentence
from gacli.models.pretrained.family import HEAD, BackboneConfig, NativeFamily, Symbol, model_types
from gacli.models.pretrained.preset import TOKENIZER
from gacli.models.pretrained.tokenizer import FILES, OPTIONS, EncoderTokenizer
from gacli.models.pretrained.weights import StoredWeights
from gacli.models.pretrained.writing import Export
from gacli.models.spec import Problem
from gacli.structure import GraphBlock, Structure, declare

BACKBONE = "backbone"
# The heads of other tasks, and indices that old files hold beside the weights.
_SPARE = re.compile(
    r"(pooler|cls|lm_head|head|decoder|classifier|pre_classifier|qa_outputs|vocab_\w+)\..*"
    r"|embeddings\.(position_ids|token_type_ids)"
)


class EncoderConfig(BackboneConfig, frozen=True):
    max_position_embeddings: PositiveInt = 512

    @model_validator(mode="after")
    def _require_heads_to_divide_width(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size is not a multiple of num_attention_heads")
        return self

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


class Texts(NamedTuple):
    """What a body reads. Each tensor is batch × tokens."""

    tokens: Symbol
    segments: Symbol | None
    """For pairs, which of the two texts each token belongs to."""
    indices: Symbol
    not_pad: Symbol
    """1 for each token but the padding token."""
    is_real: Symbol
    is_pooled: bool
    """Whether only `Encoder.pool` reads the last states."""


ConfigT = TypeVar("ConfigT", bound=EncoderConfig)


class Encoder(NativeFamily[ConfigT]):
    """A family of bidirectional text models, which gives a body and its heads' hidden layers."""

    kind = "encoder"
    uses: ClassVar = ("classification", "tagging", "embedding")
    prefix: str
    """What a model with a head puts before the names of its body's modules."""
    names: ClassVar[Mapping[str, str]]
    """The module for each layer of the body that is outside the blocks."""
    blocks_name: str
    block_names: ClassVar[Mapping[str, str]]
    """The module for each layer of a block, within that block."""
    head_names: ClassVar[Mapping[str, str]]
    """The module for each layer of a text's classifier, `HEAD` included."""

    @abc.abstractmethod
    def body(self, texts: Texts) -> tuple[Symbol, list[GraphBlock]]:
        """The last hidden states, and the blocks that led to them."""

    def pool(self, states: Symbol, is_real: Symbol) -> Symbol:
        """The vector that a classifier of whole texts starts from."""
        return states[:, 0]

    @abc.abstractmethod
    def text_features(self, pooled: Symbol) -> Symbol:
        """What the last layer gets, in a classifier of whole texts."""

    @abc.abstractmethod
    def token_features(self, states: Symbol) -> Symbol:
        """What the last layer gets, in a classifier of tokens."""

    def inert_weights(self, has_head: bool) -> dict[str, np.ndarray]:
        """The weights of the body in `transformers` that change no output, and so are not built."""
        return {}

    @property
    def segments(self) -> int:
        """How many segment ids the model has embeddings for."""
        return 0

    def embedding(self, name: str, rows: int, width: int | None = None) -> keras.Layer:
        width = width or self.config.hidden_size
        return layers.Embedding(rows, width, self.initializer(), name=name)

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
        tokenizer.segments = self.segments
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
        if config.pretrained:
            problem = heads.as_published(problem, self.preset.config)
        model = self._embedder(problem) if problem.vector_size else self._classifier(problem)
        if config.pretrained:
            with self.preset.loading():
                self._load(model, problem)
        return model

    def modules(self, model: keras.Model) -> dict[str, keras.Layer]:
        """A model with a head has the family's prefix before its body's modules."""
        head = {layer.name: layer for layer in self.head_layers(model)}
        prefix = f"{self.prefix}." if head else ""
        found = {
            prefix + self.module_name(layer.name): layer
            for layer in sublayers(model)
            if layer.weights and (layer.name in self.names or layer.name.startswith("layer"))
        }
        names = dict(self.head_names)
        if model.outputs[0].ndim == 3:  # Every family's tagger has this name.
            names[HEAD] = "classifier"
        return found | {names[name]: layer for name, layer in head.items()}

    def module_name(self, layer_name: str) -> str:
        """The module that a layer of the body stands for, in a model without a head."""
        if found := re.fullmatch(r"layer(\d+)_(.*)", layer_name):
            return f"{self.blocks_name}.{found[1]}.{self.block_names[found[2]]}"
        return self.names[layer_name]

    def head_layers(self, model: keras.Model) -> list[keras.Layer]:
        outer = [layer for layer in model.layers if layer.weights]
        return outer[1:] if outer[0].name == BACKBONE else []

    def export(self, model: keras.Model, problem: Problem) -> Export:
        inert = self.inert_weights(has_head=not problem.vector_size)
        if not problem.vector_size:
            inert = {f"{self.prefix}.{name}": values for name, values in inert.items()}
            return self.export_classifier(model, problem, constants=inert)
        pipeline = sentence.Pipeline.of(self.preset)
        return self.export_embedder(model, problem, pipeline, constants=inert)

    def _encode(self, inputs: Symbol, is_pooled: bool = False) -> tuple[Symbol, Symbol, Structure]:
        """The last hidden states, which tokens are real, and the blocks."""
        tokens, segments = (inputs[:, 0], inputs[:, 1]) if inputs.ndim == 3 else (inputs, None)
        not_pad = ops.cast(ops.not_equal(tokens, self.tokenizer.pad_id), "int32")
        seen = ops.cumsum(not_pad, axis=1)
        # A text may spell out the padding token, so only what follows its last token is padding.
        is_real = ops.less(seen - not_pad, ops.sum(not_pad, axis=1, keepdims=True))
        indices = ops.cumsum(ops.ones_like(tokens), axis=1) - 1
        states, blocks = self.body(Texts(tokens, segments, indices, not_pad, is_real, is_pooled))
        return states, is_real, Structure(blocks=blocks, ignores_padding=True)

    def _embedder(self, problem: Problem) -> keras.Model:
        inputs, pipeline = _inputs(problem), sentence.Pipeline.of(self.preset)
        x, is_real, structure = self._encode(inputs)
        self.notices = pipeline.notices
        return declare(keras.Model(inputs, pipeline.vectors(x, is_real), name="encoder"), structure)

    def _classifier(self, problem: Problem) -> keras.Model:
        if not (per_token := heads.labels_tokens(problem)):
            heads.check_one_label(problem)
        x, is_real, structure = self._encode(inner := _inputs(problem), not per_token)
        # The body is a model of its own, so that one pattern of `model.freeze` freezes it.
        backbone = keras.Model(inner, x if per_token else self.pool(x, is_real), name=BACKBONE)
        x = declare(backbone, structure)(inputs := _inputs(problem))
        if per_token:
            head = layers.Dense(problem.output_shape[-1], dtype="float32", name=HEAD)
            return keras.Model(inputs, head(self.token_features(x)), name="hub")
        return keras.Model(inputs, problem.head(self.text_features(x)), name="hub")

    def _load(self, model: keras.Model, problem: Problem) -> None:
        stored, modules = StoredWeights(self.preset, self._plain), self.modules(model)
        new, head = [], self.head_layers(model)
        for module, layer in modules.items():
            if layer.name == HEAD:
                self.notices = heads.keep_head(layer, stored, module, self.preset.config, problem)
            # A model that was published for another task may lack the head's hidden layers too.
            if layer.name == HEAD or (layer in head and f"{module}.weight" not in stored):
                new += [f"{module}.weight", f"{module}.bias"]
        stored.load(tensor for tensor in self.tensors(model) if tensor.name not in new)
        if not self.preset.has_begun:
            inert = self.inert_weights(has_head=False)
            stored.refuse_unread(lambda name: name in inert or _SPARE.fullmatch(name))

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
        return tokenizers.BertWordPieceTokenizer(str(words)).to_str().encode()


def _inputs(problem: Problem) -> Symbol:
    """Tokens of any length. A pair with segment ids has those in a second row."""
    return keras.Input((*problem.input_shape[:-1], None), dtype="int32", name="inputs")
