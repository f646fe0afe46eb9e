"""Which tokens are trained on, under templates with the habits of published ones."""

import itertools
import json
import tracemalloc

import numpy as np
import pytest

from gacli.data.chat.codec import ChatBytes, ChatCodec
from gacli.errors import UserError
from tests.chat.records import SYSTEM, WITH_TOOLS, chat, template, turns

TWO_REPLIES = chat("a", "b", "c", "d")


DROPS_REASONING = template("{{ m.content if loop.last else m.content.split('|')[-1] }}")


@pytest.mark.parametrize(
    ("train_on", "expected"),
    [
        ("assistant", "<user>a</>\n<assistant>«b</>»\n<user>c</>\n<assistant>«d</>»\n"),
        ("last", "<user>a</>\n<assistant>b</>\n<user>c</>\n<assistant>«d</>»\n"),
        ("all", "<«user>a</>\n<assistant>b</>\n<user>c</>\n<assistant>d</>»\n"),
    ],
)
def test_train_on(marked, train_on, expected):
    assert marked([TWO_REPLIES], train_on=train_on, template=template()) == [expected]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("plain", "a«b$»c«d$»"),
        (
            "alpaca",
            "### Instruction:\na\n\n### Response:\n«b$»\n\n"
            "### Instruction:\nc\n\n### Response:\n«d$»\n\n",
        ),
        (  # Marks are accepted, and the end of the turn is trained on even outside them.
            template("{% generation %}{{ m.content }}{% endgeneration %}", "{{ bos_token }}"),
            "$<user>a</>\n<assistant>«b</>»\n<user>c</>\n<assistant>«d</>»\n",
        ),
        (  # A closing text that moves to the end of each longer chat, as Phi-3's does.
            template(end="<|endoftext|>", after="FIN"),
            "<user>a$<assistant>«b$»<user>c$<assistant>«d$»FIN",
        ),
        (
            template(
                before="{{ strftime_now('%d %b %Y') }}"
                + "{% for _ in [1] %}{% break %}{% endfor %}"
            ),
            "26 Jul 2024<user>a</>\n<assistant>«b</>»\n<user>c</>\n<assistant>«d</>»\n",
        ),
    ],
)
def test_templates_need_no_marks(marked, source, expected):
    assert marked([TWO_REPLIES], template=source) == [expected]


def test_texts_that_look_like_the_template_do_not_move_the_mask(marked):
    random = np.random.default_rng(0)
    words = ["<assistant>", "</>", "\n", " ", "é", "a", "<user>", "{{ 1 }}"]
    texts = ("a".join(random.choice(words, 3)) for _ in itertools.count())
    chats = [[(next(texts), next(texts)) for _ in range(1 + n % 3)] for n in range(30)]
    expected = ["".join(f"<user>{q}</>\n<assistant>«{a}</>»\n" for q, a in c) for c in chats]
    records = [chat(*itertools.chain(*pairs)) for pairs in chats]
    assert marked(records, template=template()) == expected


def test_a_reply_that_the_template_rewrites_later_becomes_an_example_of_its_own(load, marked):
    records = [chat("a", "why|b", "c", "d", "e", "so|f")]
    assert marked(records, template=DROPS_REASONING) == [
        "<user>a</>\n<assistant>«why|b</>»\n",
        "<user>a</>\n<assistant>b</>\n<user>c</>\n<assistant>«d</>»\n"
        "<user>e</>\n<assistant>«so|f</>»\n",
    ]
    data = load(records * 4, template=DROPS_REASONING, validation_fraction=0.25)
    assert (data.train.size, data.validation.size) == (6, 2)
    assert "3 chats become 6 examples" in data.notices[-1]

    long = {"prompt": "a", "chosen": turns("x|b", "c", "d", first="assistant"), "rejected": "e"}
    with pytest.raises(UserError, match="line 1: the chat template rewrites earlier turns"):
        load([long], "preferences", template=DROPS_REASONING)


def test_a_record_may_set_the_templates_variables(marked):
    record = chat("a", "b") | {"chat_template_kwargs": {"mood": "calm"}}
    assert marked([record], template=template(before="{{ mood }}"))[0].startswith("calm<user>")


@pytest.mark.parametrize(
    ("source", "record", "message"),
    [
        (None, TWO_REPLIES, "has no chat template. To name one, set dataset.template"),
        ("chatlm", TWO_REPLIES, "does not exist. Built in are chatml"),
        ("\n{% if %}", TWO_REPLIES, "mistake in line 2"),
        ("{{ 1 }}", TWO_REPLIES, "does not show the messages' 'content'"),
        (template(end="\n"), TWO_REPLIES, "could not learn to stop"),
        (template(prompt="<assistant><think>"), TWO_REPLIES, "turn 4 with '<think>' where"),
        (template(), WITH_TOOLS, "line 1: the chat template leaves out its tools"),
        (template(), {"messages": WITH_TOOLS["messages"]}, "leaves out the tool calls of turn 2"),
        (
            template(before="{{ raise_exception('No system') if messages[0].role == 'system' }}"),
            {"messages": [SYSTEM, *turns("a", "b")]},
            "line 1: the chat template refuses it: No system. Change the record",
        ),
        (template(before="{{ messages.__class__.__mro__ }}"), TWO_REPLIES, "is unsafe"),
        (template(before="{{ messages.pop() }}"), TWO_REPLIES, "is unsafe"),
    ],
)
def test_what_cannot_be_right_is_refused(load, source, record, message):
    with pytest.raises(UserError, match=message):
        load([record], template=source)


def test_a_template_may_come_from_a_tokenizers_config(marked, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"chat_template": template()}))
    expected = marked([TWO_REPLIES], template=template())
    assert marked([TWO_REPLIES], template=tmp_path / "config.json") == expected


def test_the_start_up_line_counts_trained_tokens_and_cut_examples(load, marked):
    records = [chat("ab", "cd"), chat("a", "bcdefghi"), chat("abcdef", "g"), chat("a")]
    keys = {"template": "plain", "sequence_length": 6}
    assert marked(records, **keys) == ["ab«cd$»", "a«bcdef»"]
    data = load(records, **keys)
    assert data.notices == (
        "Training on 8 of 11 tokens (73%). dataset.sequence_length=6 cuts 1 of 2 examples; "
        "the longest has 10 tokens.",
    )
    assert "first at line 3, with no reply within dataset.sequence_length=6" in data.warnings[0]
    assert "first at line 4, with no reply by the assistant" in data.warnings[1]


def test_without_a_length_no_example_is_cut(load, marked):
    records = [chat("a", "b"), chat("a" * 600, "b" * 100)]
    assert marked(records, template="plain") == ["a«b$»", f"{'a' * 600}«{'b' * 100}$»"]
    run = load(records, template="plain").info
    assert (run.input_shape, load(records[:1]).info.input_shape) == ((704,), (512,))

    records.append(chat("a", "b" * 5000))
    with pytest.raises(UserError, match=r"line 3: it has 5,002 tokens, .*dataset\.sequence_length"):
        load(records, template="plain")
    assert marked(records, template="plain", sequence_length=5002)[2].endswith("b$»")
    with pytest.raises(UserError, match=r"line 3: .* set dataset\.sequence_length=704"):
        load(records, template="plain", saved=run)
    assert load(records, template="plain", saved=run, sequence_length=704).train.size == 3


def test_a_huge_record_costs_memory_only_for_its_text(load, marked):
    records = [chat("é" * 10, "b" * 3_000_000, "c", "d|e"), chat("a" * 3_000_000, "b")]
    keys = {"template": DROPS_REASONING, "sequence_length": 50}
    tracemalloc.start()
    data = load(records, **keys)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 3_000_000 and "the longest has at least" in data.notices[-1]
    assert marked(records, **keys) == [f"<user>{'é' * 10}</>\n<assistant>«{'b' * 9}»"]


@pytest.mark.parametrize(
    ("endless", "message"),
    [
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "runs"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(50) }}", "runs"),
        ("{{ 'a' * 10**12 }}", "makes"),
        ("{{ 9 ** (9 ** 9) }}", "makes"),
        (
            "{% set n = namespace(a='a') %}"
            "{% for i in range(60) %}{% set n.a = n.a ~ n.a %}{% endfor %}",
            "makes",
        ),
        ("{% set a = 'a' * 99999 %}{% for i in range(200) %}{{ a }}{% endfor %}", "makes"),
    ],
)
def test_a_template_that_would_not_end_is_refused(load, monkeypatch, endless, message):
    monkeypatch.setattr("gacli.data.chat.template.MAX_CPU_SECONDS", 0.02)
    monkeypatch.setattr("gacli.data.chat.template.MAX_SIZE", 10**6)
    with pytest.raises(UserError, match=f"The chat template {message} (for )?more than"):
        load([TWO_REPLIES], template=template(before=endless))


def test_a_template_for_tools_gets_the_chats_that_have_some(marked, tmp_path):
    for_tools = template(before="{% for tool in tools %}{{ tool.function.name }}{% endfor %}")
    records = [chat("a", "b") | {"tools": [{"name": "add"}]}, chat("a", "b")]
    expected = ["add<user>a</>\n<assistant>«b</>»\n", "<user>a</>\n<assistant>«b</>»\n"]
    assert marked(records[:1], template=for_tools) == expected[:1]
    named = [
        {"name": "default", "template": template()},
        {"name": "tool_use", "template": for_tools},
    ]
    (tmp_path / "config.json").write_text(json.dumps({"chat_template": named}))
    assert marked(records, template=tmp_path / "config.json") == expected


def test_bytes_have_the_offsets_of_their_characters():
    random, pieces = np.random.default_rng(0), ["a", "é", "日", "🙂", "<|", ChatBytes.END]
    for _ in range(20):
        ids, offsets, start = [], [], 0
        for piece in (chosen := random.choice(pieces, 9)):
            for unit in [piece] if piece == ChatBytes.END else piece:
                own = [257] if len(unit) > 1 else [byte + 1 for byte in unit.encode()]
                ids, offsets = ids + own, offsets + [[start, start + len(unit)]] * len(own)
                start += len(unit)
        found = ChatBytes().encode_with_offsets("".join(chosen))
        assert [one.tolist() for one in found] == [ids, offsets]


def test_a_run_keeps_its_template_and_notices_another(load, marked):
    run = load([TWO_REPLIES], template="plain")
    assert marked([chat("x", "y")], template=None, saved=run.info) == ["x«y$»"]
    assert load([TWO_REPLIES]).train.fingerprint != run.train.fingerprint
    with pytest.raises(UserError, match="trained with another chat template"):
        load([TWO_REPLIES], saved=run.info)


def test_a_prompt_is_the_training_text_up_to_the_reply(load, tmp_path):
    codec = ChatCodec(load([TWO_REPLIES], template=template()).info)

    def prompts(source):
        return [(last, codec.tokenizer.decode(ids)) for last, ids in codec.prompts(str(source))]

    (tmp_path / "lines.txt").write_text("a\n\nb \n")
    assert prompts(tmp_path / "lines.txt") == prompts("a") + prompts("b")
    assert prompts(tmp_path / "chats.jsonl") == [
        ("c", "<user>a</>\n<assistant>b</>\n<user>c</>\n<assistant>")
    ]


@pytest.mark.parametrize("size", [1, 3, 100])
def test_generated_text_stops_at_the_end_of_the_turn(load, size):
    codec = ChatCodec(load([TWO_REPLIES]).info)
    for text, reply in [("a <|im b<|im_end|>\nmore", "a <|im b"), ("cut <|im_e", "cut <|im_e")]:
        pieces = (text[start : start + size] for start in range(0, len(text), size))
        assert "".join(codec.until_end_of_turn(pieces)) == reply
