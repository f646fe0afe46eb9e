import json


def turns(*texts, first="user"):
    """Messages that alternate between the user and the assistant."""
    roles = ["user", "assistant"] if first == "user" else ["assistant", "user"]
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]


def chat(*texts):
    return {"messages": turns(*texts)}


SYSTEM = {"role": "system", "content": "Be brief."}
TOOL = {"name": "add", "parameters": {"type": "object"}}
CALL = {"name": "add", "arguments": {"b": 2, "a": "<é>"}}
WITH_TOOLS = {
    "tools": [{"type": "function", "function": TOOL}],
    "messages": [
        *turns("Sum?"),
        {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "Three."},
    ],
}


def template(reply="{{ m.content }}", before="", end="</>\n", prompt="<assistant>", after=""):
    return (
        before
        + "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}"
        + reply
        + "{% else %}{{ m.content }}{% endif %}{{ "
        + json.dumps(end)
        + " }}{% endfor %}{% if add_generation_prompt %}"
        + prompt
        + "{% else %}"
        + after
        + "{% endif %}"
    )
