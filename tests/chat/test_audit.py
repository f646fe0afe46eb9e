"""Nothing in a record is lost to a template: it is trained on, or refused with a remedy."""

import pytest

from gacli.data.chat.codec import ChatCodec
from gacli.errors import UserError
from tests.chat.records import CALL, SYSTEM, chat, template, turns

TAGGED = "<think>\nwhy\n</think>\n\n"
READS_A_FIELD = template("{{ m.reasoning_content ~ '|' if loop.last }}{{ m.content }}")
# As DeepSeek-R1's does, it opens the reasoning in its prompt and cuts it from every reply.
CUTS_REASONING = template("{{ m.content.split('</think>')[-1] }}", prompt="<assistant><think>")
# As Mistral's does, it shows the system text only while the user's turn is the last.
SYSTEM_IN_PROMPT = (
    "{% for m in messages if m.role != 'system' %}<{{ m.role }}>"
    "{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content }}</>{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)
CALLS = "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}"
CALL_OR_TEXT = template(CALLS + "{{ m.content if not m.tool_calls }}")


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


WITH_REASONING = [
    *(
        {"messages": [*turns("a"), reply("b", **{name: "why"})]}
        for name in ("thinking", "reasoning")
    ),
    {"messages": [*turns("a"), reply("b", reasoning_content="why")]},
    chat("a", [{"type": "thinking", "thinking": "why"}, {"type": "text", "text": "b"}]),
    chat("a", TAGGED + "b"),
    {"question": "a", "reasoning": "why", "answer": "b"},
]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (READS_A_FIELD, "<assistant>«why|b</>»\n"),
        (template(), f"<assistant>«{TAGGED}b</>»\n"),
        (CUTS_REASONING, "<assistant><think>«\nwhy\n</think>\n\nb</>»\n"),
        (
            template("{{ m.thinking ~ '|' if enable_thinking }}{{ m.content }}"),
            "<assistant>«why|b</>»\n",
        ),
    ],
)
def test_reasoning_in_any_form_is_trained_on(marked, source, expected):
    assert marked(WITH_REASONING, template=source) == ["<user>a</>\n" + expected] * 6


def test_reasoning_may_be_omitted_and_is_named_where_gacli_writes_it(load, marked):
    assert marked(WITH_REASONING, template="plain", omit="reasoning") == ["a«b$»"] * 6
    assert "between <think> and </think>" in load(WITH_REASONING).notices[0]
    assert marked(WITH_REASONING[:1], template="plain", legacy_reading=True) == ["a«b$»"]


def test_the_reasoning_of_earlier_turns_is_trained_on_but_is_no_context(marked):
    record = {"messages": [*turns("a"), reply("b", thinking="why"), *turns("c", "d")]}
    assert marked([record], template="plain") == [f"a«{TAGGED}b$»", "ab$c«d$»"]
    assert marked([record], template="plain", train_on="all") == [f"a«{TAGGED}b$cd$»"]
    assert marked([record], template="plain", train_on="last") == ["ab$c«d$»"]


def test_a_prompt_that_opens_reasoning_asks_for_it_only_where_there_is_none(load):
    with pytest.raises(UserError, match="Give the reply its reasoning_content"):
        load([chat("a", "b")], template=CUTS_REASONING)
    with pytest.raises(UserError, match=r"told from its prompt\. Instead, set dataset\.template"):
        load(WITH_REASONING, template=template(prompt="<assistant>!"))


def test_a_system_text_that_only_prompts_show_is_kept(marked):
    record = {"messages": [SYSTEM, *turns("a", "b", "c", "d")]}
    last = "<user>a</><assistant>b</><user>Be brief.c</><assistant>"
    assert marked([record], template=SYSTEM_IN_PROMPT) == [
        "<user>Be brief.a</><assistant>«b</>»",
        f"{last}«d</>»",
    ]
    assert marked([record], template=SYSTEM_IN_PROMPT, train_on="all") == [f"<«{last[1:]}d</>»"]


def only(condition):
    return template().replace("for m in messages", f"for m in messages if {condition}")


LOSSES = [
    (CALL_OR_TEXT, [reply("One moment", tool_calls=[CALL])], "text beside a tool call of turn 2"),
    (only("m.role != 'system'"), [reply("b"), SYSTEM, reply("c")], "later system text of turn 3"),
    # The result's text also stands in the user's turn, and only a probe shows the loss.
    (
        only("m.role != 'tool'"),
        [reply("b"), {"role": "tool", "content": "a"}, reply("c")],
        "tool result of turn 3",
    ),
    (
        template("{{ m.content }}{{ m.tool_calls[0] | tojson if m.tool_calls }}"),
        [reply("", tool_calls=[CALL, {"name": "second"}])],
        'tool calls of turn 2 ."second"',
    ),
    (
        template("{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}"),
        [reply("", tool_calls=[CALL])],
        "tool calls of turn 2",
    ),
    (
        template("{{ m.content[:20] }}"),
        [reply("A long reply of several words")],
        "assistant's text",
    ),
    (
        template("{{ m.thinking if m.tool_calls }}{{ m.content }}"),
        [reply("b", thinking="why")],
        "reasoning of turn 2",
    ),
]


@pytest.mark.parametrize("train_on", ["assistant", "all"])
@pytest.mark.parametrize(("source", "rest", "message"), LOSSES)
def test_what_a_template_drops_is_refused_and_each_remedy_works(
    marked, source, rest, message, train_on
):
    # The first record shows that the template can render the kinds that it has.
    records = [chat("x", "y"), {"messages": [*turns("a"), *rest]}]
    with pytest.raises(UserError, match=f"line 2: .* leaves out the {message}") as refusal:
        marked(records, template=source, train_on=train_on)
    *_, text = marked(records, template="chatml", train_on=train_on)
    assert all(turn["content"] in text for turn in rest)
    if "dataset.omit" in str(refusal.value):
        name = str(refusal.value).split()[-3]
        assert len(marked(records, template=source, train_on=train_on, omit=name)) == 2


def test_trimmed_quoted_or_respaced_text_is_no_loss(marked):
    text = ' Say "é"\r\n\r\ntwice '
    for change in ("trim", "tojson", "tojson(true)", "replace('\\r\\n', '\\n')"):
        [found] = marked([chat("a", text)], template=template(f"{{{{ m.content | {change} }}}}"))
        assert "twice" in found


def test_a_prompt_is_checked_too(load, tmp_path):
    codec = ChatCodec(load([chat("a", "b")], template=only("m.role != 'system'")).info)
    (tmp_path / "new.jsonl").write_text('{"system": "Be brief.", "prompt": "a"}')
    with pytest.raises(
        UserError, match=r"line 1: the chat template leaves out the system text .* remove that"
    ):
        list(codec.prompts(str(tmp_path / "new.jsonl")))


def test_a_part_is_omitted_under_any_of_its_names(marked):
    record = chat("a", "b") | {"functions": [{"name": "add"}], "system_prompt": "Be brief."}
    assert marked([record], template="plain", omit=["tools", "system"]) == ["a«b$»"]
