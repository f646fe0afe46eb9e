"""BERT and its near copies: RoBERTa, XLM-RoBERTa and MPNet."""

from collections.abc import Mapping
from typing import ClassVar, Literal, TypeVar

from keras import ops
from pydantic import NonNegativeInt, PositiveInt

from gacli.models.pretrained.encoder import HEAD, POOLER, Encoder, EncoderConfig
from gacli.models.pretrained.family import Symbol
from gacli.models.spec import dropout

# The distances at which MPNet's next bucket begins: each of the first eight, then by ratios of √2.
BUCKET_STARTS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91)


class BertConfig(EncoderConfig, frozen=True):
    type_vocab_size: PositiveInt = 2


ConfigT = TypeVar("ConfigT", bound=BertConfig)


class Bert(Encoder[ConfigT]):
    config_class: type = BertConfig
    prefix, blocks_name = "bert", "encoder.layer"
    names: ClassVar[Mapping[str, str]] = {
        "token_embedding": "embeddings.word_embeddings",
        "position_embedding": "embeddings.position_embeddings",
        "segment_embedding": "embeddings.token_type_embeddings",
        "embedding_norm": "embeddings.LayerNorm",
        POOLER: "pooler.dense",
        HEAD: "classifier",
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

    def embed(self, tokens: Symbol, indices: Symbol, not_pad: Symbol) -> Symbol:
        x = super().embed(tokens, indices, not_pad)
        if "segment_embedding" not in self.names:
            return x
        segments = self.embedding("segment_embedding", self.config.type_vocab_size)
        return x + segments(ops.zeros_like(tokens))

    def summarize(self, first_token: Symbol) -> Symbol:
        return self.pooler(first_token, "tanh")


class RobertaConfig(BertConfig, frozen=True):
    pad_token_id: NonNegativeInt = 1


class Roberta(Bert[RobertaConfig]):
    """RoBERTa numbers the positions from after the padding's id."""

    config_class: type = RobertaConfig
    prefix = "roberta"
    names: ClassVar = {**Bert.names, POOLER: "classifier.dense", HEAD: "classifier.out_proj"}

    @property
    def most_tokens(self) -> int:
        return self.config.max_position_embeddings - self.config.pad_token_id - 1

    def positions(self, indices: Symbol, not_pad: Symbol) -> Symbol:
        return ops.cumsum(not_pad, axis=1) * not_pad + self.config.pad_token_id

    def summarize(self, first_token: Symbol) -> Symbol:
        return super().summarize(dropout(first_token, self.config.head_dropout, "pooler_dropout"))


class MpnetConfig(RobertaConfig, frozen=True):
    # `transformers` computes with these values, whatever the config says.
    pad_token_id: Literal[1] = 1
    relative_attention_num_buckets: Literal[32] = 32


class Mpnet(Roberta):
    config_class = MpnetConfig
    prefix = "mpnet"
    names: ClassVar = {
        **{layer: name for layer, name in Roberta.names.items() if layer != "segment_embedding"},
        "relative_bias": "encoder.relative_attention_bias",
    }
    block_names: ClassVar = {
        **Bert.block_names,
        "query": "attention.attn.q",
        "key": "attention.attn.k",
        "value": "attention.attn.v",
        "attention_output": "attention.attn.o",
        "attention_norm": "attention.LayerNorm",
    }

    def attention_bias(self, mask: Symbol, indices: Symbol) -> Symbol:
        """Each head has a bias for how far the key is before or after the query."""
        ahead = ops.expand_dims(indices, 1) - ops.expand_dims(indices, 2)
        distance, side = ops.absolute(ahead), len(BUCKET_STARTS) + 1
        buckets = ops.cast(ops.greater(ahead, 0), "int32") * side
        for start in BUCKET_STARTS:
            buckets += ops.cast(ops.greater_equal(distance, start), "int32")
        table = self.embedding("relative_bias", 2 * side, self.config.num_attention_heads)
        return mask + ops.transpose(table(buckets), (0, 3, 1, 2))


FAMILIES = {"bert": Bert, "roberta": Roberta, "xlm-roberta": Roberta, "mpnet": Mpnet}
