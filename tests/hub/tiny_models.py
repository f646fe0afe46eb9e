"""Tiny random models in Hugging Face's format, made without PyTorch.

Each has settings off their defaults, so that a field which is dropped changes the logits.
"""

import json
from pathlib import Path

import numpy as np

TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MERGES = [("Ċ", "Ċ"), ("h", "e"), ("Ġ", "t"), ("Ġt", "he"), ("i", "n")]
# More rows than the tokenizer has tokens, as in Qwen.
COMMON = {"vocab_size": 272, "bos_token_id": 1, "eos_token_id": 2}
SIZES = COMMON | {
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 0.02,
    "rope_theta": 50.0,
}
LLAMA3 = {"low_freq_factor": 1.5, "high_freq_factor": 5.0, "original_max_position_embeddings": 64}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 4.0}
GPT2 = COMMON | {"model_type": "gpt2", "n_embd": 24, "n_layer": 2, "n_head": 4, "n_positions": 256}
CONFIGS = {
    "llama": SIZES | {"model_type": "llama", "tie_word_embeddings": True},
    "llama3": SIZES
    | {"model_type": "llama", "head_dim": 8, "attention_bias": True, "mlp_bias": True}
    | {"rope_scaling": {"rope_type": "llama3", "factor": 8.0} | LLAMA3, "hidden_act": "gelu"},
    "mistral": SIZES
    | {"model_type": "mistral", "sliding_window": 3, "head_dim": 4, "attention_bias": True}
    | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 9.0}},
    "qwen2": SIZES
    | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 4}
    | {"max_window_layers": 1, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "qwen3": SIZES
    | {"model_type": "qwen3", "head_dim": 16, "sliding_window": 2, "rope_scaling": YARN}
    | {"tie_word_embeddings": True},
    "gemma": SIZES
    | {"model_type": "gemma", "head_dim": 8, "num_key_value_heads": 1, "hidden_act": "gelu"},
    "gpt2": GPT2
    | {"n_inner": 20, "layer_norm_epsilon": 0.02, "scale_attn_by_inverse_layer_idx": True},
}
TOKENS = np.random.default_rng(0).integers(3, 264, (1, 12), np.int32)


def hub_config(preset, **keys):
    from gacli.config.schema.models import HubConfig

    return HubConfig(_target_="gacli.models.hub.build", preset=str(preset), **keys)


def write(name, folder, *, shards=1, **changes):
    """Write a model of `CONFIGS`, and return its folder. `changes` go into its config.json."""
    from safetensors.numpy import save_file

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    write_tokenizer(folder)
    tensors = weights(CONFIGS[name])
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    files = {key: f"model-{i % shards}.safetensors" for i, key in enumerate(tensors)}
    for file in set(files.values()):
        part = {key: tensors[key] for key in tensors if files[key] == file}
        save_file(part, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def write_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    tokenizer = Tokenizer(models.BPE({word: id for id, word in enumerate(words)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    options |= dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL, strict=True))
    (folder / "tokenizer_config.json").write_text(json.dumps(options))


def weights(config):
    """Values that bfloat16 holds exactly, as those of most published models are."""
    random, tensors = np.random.RandomState(0), {}
    shapes = gpt2_shapes(config) if config["model_type"] == "gpt2" else llama_shapes(config)
    for name, shape in shapes.items():
        is_scale = len(shape) == 1 and name.endswith("weight") and config["model_type"] != "gemma"
        tensors[name] = (is_scale + random.randint(-48, 49, shape) / 128).astype(np.float32)
    return tensors


def llama_shapes(config):
    family, width, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    linear = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    biased = list(linear)[: 7 if config.get("mlp_bias") else 3 if family == "qwen2" else 0]
    block = {f"{name}.weight": shape for name, shape in linear.items()}
    block |= {f"{name}.bias": linear[name][:1] for name in biased}
    block |= {f"{name}_layernorm.weight": (width,) for name in ("input", "post_attention")}
    if family == "qwen3":
        block |= {f"self_attn.{name}_norm.weight": (size,) for name in "qk"}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in block.items()}
    if not config.get("tie_word_embeddings", family == "gemma"):
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    return shapes | {"model.norm.weight": (width,)}


def gpt2_shapes(config):
    """Named without `transformer.`, as in GPT-2's own file."""
    width, inner = config["n_embd"], config["n_inner"]
    block = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, inner),
        "mlp.c_proj": (inner, width),
    }
    modules = {f"h.{i}.{name}": block[name] for i in range(config["n_layer"]) for name in block}
    shapes = {
        "wte.weight": (config["vocab_size"], width),
        "wpe.weight": (config["n_positions"], width),
    }
    for name, shape in (modules | {"ln_f": (width,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return shapes
