"""Eight SGD steps of SFT and of DPO in PyTorch with PEFT, on whole batches.

To rewrite `peft_expected/`, run it with the peer environment's Python:

python -m tests.hub.with_peft
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from tests.hub import tiny_models

EXPECTED = Path(__file__).with_name("peft_expected")
STEPS, BATCH, BETA = 8, 3, 0.2
LEARNING_RATE = 0.02
# A prompt, a chosen reply and a rejected one. The last batch of each epoch is short.
PAIRS = [
    ("Hi", "Hello there", "Go"),
    ("2+2?", "4", "five or so"),
    ("Sky?", "Blue", "In the sea"),
    ("Name a cat", "Tom", "No."),
    ("Thanks", "Any time", "?"),
]


def write_records(path, task):
    records = []
    for prompt, chosen, rejected in PAIRS:
        asked, replies = _turn("user", prompt), [_turn("assistant", x) for x in (chosen, rejected)]
        asked = [*_turn("system", "A"), *asked]
        pair = {"prompt": asked, "chosen": replies[0], "rejected": replies[1]}
        records.append(pair if task == "dpo" else {"messages": asked + replies[0]})
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return records


def _turn(role, content):
    return [{"role": role, "content": content}]


def load_base(source):
    import torch
    from transformers import AutoModelForCausalLM

    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(source, **options)


def write_start(source, folder):
    """B is not zero, so that A has a gradient from the first step on."""
    import peft
    import torch

    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=2,
        lora_alpha=6,
        target_modules="all-linear",
        rank_pattern={"v_proj": 3},
        alpha_pattern={"mlp.up_proj": 1.5},
        task_type="CAUSAL_LM",
    )
    model = peft.get_peft_model(load_base(source), config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.01)
    model.peft_config["default"].base_model_name_or_path = "base"
    model.save_pretrained(folder, save_embedding_layers=False)
    (Path(folder) / "README.md").unlink(missing_ok=True)


def reply_log_probabilities(model, tokenizer, chats):
    """For each chat, those of the last reply's tokens and of its end-of-turn token."""
    import torch

    def encode(messages, **options):
        text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
        return tokenizer(text, add_special_tokens=False).input_ids

    rows = [encode(chat)[:-1] for chat in chats]  # A newline follows the end-of-turn token.
    width = max(map(len, rows))
    tokens = torch.tensor([row + [0] * (width - len(row)) for row in rows])
    scores = model(tokens[:, :-1]).logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
    starts = [len(encode(chat[:-1], add_generation_prompt=True)) for chat in chats]
    return [scores[i, starts[i] - 1 : len(row) - 1] for i, row in enumerate(rows)]


def loss_of(model, start, tokenizer, task, records):
    import torch

    if task == "sft":
        chats = [record["messages"] for record in records]
        return -torch.cat(reply_log_probabilities(model, tokenizer, chats)).mean()

    def margins(model):
        chats = [one["prompt"] + one[key] for one in records for key in ("chosen", "rejected")]
        sums = torch.stack([one.sum() for one in reply_log_probabilities(model, tokenizer, chats)])
        return sums[0::2] - sums[1::2]

    with torch.no_grad():
        reference = margins(start)
    return -torch.nn.functional.logsigmoid(BETA * (margins(model) - reference)).mean()


def train(source, folder, learning_rate=LEARNING_RATE):
    """Write a starting adapter to `folder`, and beside it what each task makes of it."""
    import peft
    import torch
    from transformers import AutoTokenizer

    write_start(source, folder)
    tokenizer, arrays = AutoTokenizer.from_pretrained(source), {}
    reference = peft.PeftModel.from_pretrained(load_base(source), folder).eval()
    for task in ("sft", "dpo"):
        model = peft.PeftModel.from_pretrained(load_base(source), folder, is_trainable=True).eval()
        optimizer = torch.optim.SGD(model.parameters(), learning_rate)
        with tempfile.NamedTemporaryFile() as file:
            records = write_records(file.name, task)
        starts, losses = range(0, len(records), BATCH), []
        for step in range(STEPS):
            start = starts[step % len(starts)]
            loss = loss_of(model, reference, tokenizer, task, records[start : start + BATCH])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        state = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        arrays[task] = np.concatenate([state[key].numpy().ravel() for key in sorted(state)])
        arrays[f"{task}_losses"] = np.array(losses)
    np.savez(Path(folder) / "trained.npz", **arrays)


def logits(source, adapter, file):
    import peft
    import torch

    model = peft.PeftModel.from_pretrained(load_base(source), adapter).eval()
    with torch.no_grad():
        np.save(file, model(torch.tensor(tiny_models.TOKENS).long()).logits.numpy())


def replies(source, folder, prompt):
    """Write what an export replies, given nothing but its own files. `source` is PEFT's base."""
    import peft
    from transformers import AutoTokenizer, GenerationConfig

    model = (
        peft.PeftModel.from_pretrained(load_base(source), folder) if source else load_base(folder)
    )
    tokenizer, settings = (
        AutoTokenizer.from_pretrained(folder),
        GenerationConfig.from_pretrained(folder),
    )
    inputs = tokenizer.apply_chat_template(
        _turn("user", prompt), add_generation_prompt=True, return_tensors="pt"
    )
    settings.max_new_tokens = 30
    ids = model.generate(**inputs, generation_config=settings, tokenizer=tokenizer)[0]
    Path(folder, "reply.txt").write_text(tokenizer.decode(ids))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        train(tiny_models.write("llama", scratch), EXPECTED)
