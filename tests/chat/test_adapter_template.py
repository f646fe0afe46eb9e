"""A run that starts from an adapter prompts it with the template that it learned."""

import json
from pathlib import Path

import pytest

from gacli.assembly.build import load_data
from gacli.config.compose import compose
from gacli.data.chat.template import read_templates
from gacli.errors import UserError

CHATML, PLAIN = (read_templates(name)["default"] for name in ("chatml", "plain"))
LISTED = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": PLAIN}]


def templates(*keys, saved=None):
    config = compose(["dataset=chat", "dataset.path=a.jsonl", "lora.path=adapter", *keys])
    info = load_data(config, saved=saved).info
    return [info.preprocessing.get(key) for key in ("chat_template", "tool_template")], info


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": CHATML, "additional_chat_templates/tool_use.jinja": PLAIN},
        {"tokenizer_config.json": json.dumps({"chat_template": LISTED})},
    ],
)
def test_an_adapter_brings_its_templates(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.jsonl").write_text('{"prompt": "a", "completion": "b"}')
    Path("adapter/additional_chat_templates").mkdir(parents=True)
    Path("adapter/tokenizer_config.json").write_text('{"chat_template": null}')
    with pytest.raises(UserError, match="has no chat template"):
        templates()
    for name, text in files.items():
        Path("adapter", name).write_text(text)
    assert templates()[0] == [CHATML, PLAIN]
    named, info = templates("dataset.template=plain")
    assert named == templates(saved=info)[0] == [PLAIN, None]
    with pytest.raises(UserError, match="has no chat template"):
        templates("dataset.legacy_reading=true")
