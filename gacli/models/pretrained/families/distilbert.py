"""DistilBERT: BERT without segments, under other names."""

from typing import ClassVar

from pydantic import Field, PositiveInt

from gacli.models.pretrained.encoder import HEAD, POOLER, Encoder, EncoderConfig
from gacli.models.pretrained.family import Activation, Symbol


class DistilBertConfig(EncoderConfig, frozen=True):
    hidden_size: PositiveInt = Field(validation_alias="dim")
    num_hidden_layers: PositiveInt = Field(validation_alias="n_layers")
    num_attention_heads: PositiveInt = Field(validation_alias="n_heads")
    intermediate_size: PositiveInt = Field(3072, validation_alias="hidden_dim")
    hidden_act: Activation = Field("gelu", validation_alias="activation")
    hidden_dropout_prob: float = Field(0.1, ge=0, lt=1, validation_alias="dropout")
    attention_probs_dropout_prob: float = Field(
        0.1, ge=0, lt=1, validation_alias="attention_dropout"
    )
    classifier_dropout: float = Field(0.2, ge=0, lt=1, validation_alias="seq_classif_dropout")


class DistilBert(Encoder[DistilBertConfig]):
    config_class = DistilBertConfig
    prefix, blocks_name, body_pooler = "distilbert", "transformer.layer", None
    names: ClassVar = {
        "token_embedding": "embeddings.word_embeddings",
        "position_embedding": "embeddings.position_embeddings",
        "embedding_norm": "embeddings.LayerNorm",
        POOLER: "pre_classifier",
        HEAD: "classifier",
    }
    block_names: ClassVar = {
        "query": "attention.q_lin",
        "key": "attention.k_lin",
        "value": "attention.v_lin",
        "attention_output": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "expand": "ffn.lin1",
        "project": "ffn.lin2",
        "output_norm": "output_layer_norm",
    }

    @property
    def attention_output_dropout(self) -> float:
        return 0

    def summarize(self, first_token: Symbol) -> Symbol:
        return self.pooler(first_token, "relu")


FAMILIES = {"distilbert": DistilBert}
