import json

import numpy as np
import pytest

from gacli import data
from gacli.config.schema.datasets.chats import ChatConfig
from gacli.data.targets import NextTokens, Preferences


@pytest.fixture
def load(tmp_path):
    """Open records, a file's text or a file, in bytes and by default with `chatml`."""

    def load(records, source="chat", train_on="assistant", saved=None, tokenizer=None, **keys):
        path = records
        if isinstance(records, list | str):
            path = tmp_path / "chats.jsonl"
            lines = [records] if isinstance(records, str) else map(json.dumps, records)
            path.write_text("\n".join(lines), "utf-8")
        if "{" in str(keys.get("template")):
            (tmp_path / "own.jinja").write_text(keys["template"], "utf-8")
            keys["template"] = tmp_path / "own.jinja"
        keys = {"template": "chatml", "validation_fraction": 0} | keys
        config = ChatConfig(_target_=f"gacli.data.chat.open_{source}", path=path, **keys)
        task = NextTokens("language_model", train_on) if source == "chat" else Preferences("dpo")
        return data.load(config, task=task, seed=0, saved=saved, tokenizer=tokenizer)

    return load


@pytest.fixture
def marked(load):
    """Each training text, with what is trained on in «», decoded here and not by the codec."""

    def text_of(x, y):
        assert y[-1] == -1 and all(y[i] in (-1, x[i + 1]) for i in range(len(x) - 1))
        out, inside = b"", False
        for token, is_trained in [*zip(x, [False, *(y[:-1] >= 0)], strict=True), (0, False)]:
            if is_trained != inside:
                out, inside = out + ("«" if is_trained else "»").encode(), is_trained
            out += b"$" if token == 257 else bytes([token - 1] if token else [])
        return out.decode()

    def marked(*arguments, **keys):
        split = load(*arguments, **keys).train
        x, y = (t.numpy().reshape(-1, t.shape[-1]) for t in split.fetch(np.arange(split.size))[:2])
        return list(map(text_of, x, y))

    return marked
