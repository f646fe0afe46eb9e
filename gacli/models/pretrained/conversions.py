"""The configs that keras-hub converts to the published model, for each `model_type`.

Each class lists the fields that keras-hub's converter drops. One whose type has a single value is
what keras-hub builds anyway, so any other value is refused by name. `arguments` passes on the rest.
The tests compare each type with `transformers`.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    Field,
    PositiveFloat,
    ValidationInfo,
    model_validator,
)

ApproximateGelu = Literal["gelu_new", "gelu_fast", "gelu_pytorch_tanh"]


def only(built: float) -> AfterValidator:
    """Allow a field one float, which `Literal` cannot hold."""

    def check(value: float, info: ValidationInfo) -> float:
        _require(str(info.field_name), value, built)
        return value

    return AfterValidator(check)


class Conversion(BaseModel, frozen=True, protected_namespaces=()):
    def arguments(self) -> dict[str, Any]:
        """What keras-hub's backbone takes, and its converter leaves out."""
        return {}


class PlainRope(BaseModel, frozen=True):
    rope_type: Literal["default"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: float | None = None
    partial_rotary_factor: Literal[1] = 1


class LinearRope(BaseModel, frozen=True):
    rope_type: Literal["default", "linear"]
    rope_theta: float | None = None


class LanguageModel(Conversion, frozen=True):
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    attention_dropout: Literal[0] = 0
    rope_scaling: PlainRope | None = None
    rope_parameters: PlainRope | None = None
    partial_rotary_factor: Literal[1] = 1
    use_sliding_window: Literal[False] = False


class SmolLm3(LanguageModel, frozen=True):
    mlp_bias: Literal[False] = False
    tie_word_embeddings: Literal[True] = True


class Mixtral(LanguageModel, frozen=True):
    tie_word_embeddings: Literal[False] = False
    router_jitter_noise: Literal[0] = 0
    router_aux_loss_coef: float = 0.001

    def arguments(self) -> dict[str, Any]:
        return {"router_aux_loss_coef": self.router_aux_loss_coef}


class Qwen2Moe(LanguageModel, frozen=True):
    tie_word_embeddings: Literal[False] = False
    qkv_bias: Literal[True] = True
    mlp_only_layers: tuple[()] | None = None


class Qwen3Moe(LanguageModel, frozen=True):
    rms_norm_eps: Annotated[float, only(1e-6)] = 1e-6
    mlp_only_layers: tuple[()] | None = None

    def arguments(self) -> dict[str, Any]:
        return {"sliding_window_size": None}


class Gemma(Conversion, frozen=True):
    head_dim: int = 256
    query_pre_attn_scalar: float = 256
    hidden_activation: ApproximateGelu = "gelu_pytorch_tanh"
    rms_norm_eps: Annotated[float, only(1e-6)] = 1e-6
    attention_bias: Literal[False] = False
    attention_dropout: Literal[0] = 0
    tie_word_embeddings: Literal[True] = True
    use_bidirectional_attention: Literal[False, None] = None
    layer_types: tuple[str, ...] | None = None

    @model_validator(mode="after")
    def _require_what_keras_hub_builds(self) -> Self:
        _require("query_pre_attn_scalar", self.query_pre_attn_scalar, self.head_dim)
        return self

    def _require_full_attention_every(self, period: int) -> None:
        for number, kind in enumerate(self.layer_types or (), start=1):
            expected = "sliding_attention" if number % period else "full_attention"
            _require(f"layer_types.{number - 1}", kind, expected)


class Gemma2(Gemma, frozen=True):
    rope_theta: Literal[10000] = 10000
    rope_scaling: PlainRope | None = None
    rope_parameters: PlainRope = PlainRope()

    @model_validator(mode="after")
    def _require_its_attention(self) -> Self:
        self._require_full_attention_every(2)
        _require("rope_parameters.rope_theta", self.rope_parameters.rope_theta or 10000, 10000)
        return self


class Gemma3(Gemma, frozen=True):
    sliding_window_pattern: Literal[6] = 6
    rope_theta: Literal[1000000] = 1000000
    rope_local_base_freq: Literal[10000] = 10000
    rope_scaling: LinearRope | None = None
    rope_parameters: dict[Literal["full_attention", "sliding_attention"], LinearRope] | None = None
    # `transformers` reads this field and does not apply it, but keras-hub does.
    attn_logit_softcapping: None = None

    @model_validator(mode="after")
    def _require_its_attention(self) -> Self:
        self._require_full_attention_every(self.sliding_window_pattern)
        for kind, rope in (self.rope_parameters or {}).items():
            theta = self.rope_theta if kind == "full_attention" else self.rope_local_base_freq
            _require(f"rope_parameters.{kind}.rope_theta", rope.rope_theta or theta, theta)
        return self


class Albert(Conversion, frozen=True):
    hidden_act: ApproximateGelu = "gelu_new"
    position_embedding_type: Literal["absolute"] = "absolute"
    layer_norm_eps: Annotated[float, only(1e-12)] = 1e-12
    hidden_dropout_prob: float = 0
    attention_probs_dropout_prob: float = 0

    @model_validator(mode="after")
    def _require_what_keras_hub_builds(self) -> Self:
        _require("hidden_dropout_prob", self.hidden_dropout_prob, self.attention_probs_dropout_prob)
        return self


class Vision(Conversion, frozen=True):
    hidden_act: Literal["gelu"] = "gelu"
    num_channels: Literal[3] = 3


class Vit(Vision, frozen=True):
    layer_norm_eps: PositiveFloat = 1e-12

    def arguments(self) -> dict[str, Any]:
        return {"layer_norm_epsilon": self.layer_norm_eps}


class Deit(Vision, frozen=True):
    qkv_bias: Literal[True] = True


class Swin(Vision, frozen=True):
    use_absolute_embeddings: Literal[False] = False
    layer_norm_eps: Annotated[float, only(1e-5)] = 1e-5


class Timm(Conversion, frozen=True):
    """timm names a whole architecture, and these fields change it."""

    global_pool: Literal["avg"] = "avg"
    model_args: dict[str, Any] = Field(default_factory=dict, max_length=0)


CONVERSIONS: dict[str, type[Conversion]] = {
    "albert": Albert,
    "deit": Deit,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "mixtral": Mixtral,
    "qwen2_moe": Qwen2Moe,
    "qwen3_moe": Qwen3Moe,
    "smollm3": SmolLm3,
    "swin": Swin,
    "vit": Vit,
}
# Those that read a text in both directions, and so expect its end token even if it is cut.
ENCODERS = ("albert",)


def _require(field: str, value: Any, built: Any) -> None:
    if value != built:
        raise ValueError(f"{field} is {value}, and keras-hub builds only {built}")
