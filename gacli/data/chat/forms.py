"""The forms that a record of a chat, or of a preference, may take.

Each field that is read is removed from the record. A field of a known kind that then remains must
repeat what the chat says, so that no part of a conversation is dropped.
"""

import contextlib
import json
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from gacli.data.chat.messages import (
    REASONING_FIELDS,
    BadChat,
    Chat,
    Message,
    as_list,
    as_message,
    fields_of,
    parsed,
    reasoning_of,
    shown,
    split_reasoning,
    with_reasoning,
)
from gacli.data.labels import listed
from gacli.records import Record

CHAT_FORM = (
    'A record is one object, like {"messages": [{"role": "user", "content": "…"}, '
    '{"role": "assistant", "content": "…"}]}, or has \'prompt\' and \'completion\', Alpaca\'s '
    "'instruction' and 'output', or ShareGPT's 'conversations'."
)
PREFERENCE_FORM = 'A record is one object, like {"prompt": "…", "chosen": "…", "rejected": "…"}.'
# Finding the trained tokens renders a chat twice for each reply.
MAX_MESSAGES = 1000

_TURNS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question")
_INPUTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt", "system_message")
_REPLIES = ("completion", "output", "response", "answer")
_SIDES = ("chosen", "rejected")
_CONTEXT_FIELDS = frozenset((*_TURNS, *_PROMPTS, *_INPUTS, *_SYSTEMS, "history"))
_CHAT_FIELDS = _CONTEXT_FIELDS | {*_REPLIES, *REASONING_FIELDS}
# The fields that every message has, and all those whose meaning gacli knows.
_OWN = frozenset({"role", "content"})
_READ_HERE = _OWN | {"weight", "tool_calls", "tool_call_id", *REASONING_FIELDS}
FIELD_NAMES = (*_TURNS, *_PROMPTS, *_REPLIES, *_SIDES)
"""One of these stands in the header of any table of chats."""

Fields = dict[str, Any]


def value_of(record: Record) -> Any:
    """Return a record's value as JSON would have held it."""
    if record.is_flat:
        return {name: _from_cell(name, cell) for name, cell in record.value.items()}
    # Parquet gives each tool call the arguments of all the others, as nulls.
    return _without_nulls(record.value) if record.unit == "row" else record.value


def _from_cell(name: str, cell: str | None) -> Any:
    """A cell of a prompt or a reply holds a text, or messages as JSON."""
    if cell and cell.lstrip()[:1] in "[{" and name.lower() in (*_PROMPTS, *_REPLIES, *_SIDES):
        with contextlib.suppress(ValueError, RecursionError, BadChat):
            return _messages(as_list(cell, name), name) or cell
    return cell


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


class ChatReader:
    """Turns records into chats, and notes the fields that it has no use for."""

    def __init__(self, omit: Collection[str] = (), *, is_legacy: bool = False) -> None:
        """`omit` and `is_legacy` are `dataset.omit` and `dataset.legacy_reading`."""
        self._omit, self._is_legacy = {name.lower() for name in omit}, is_legacy
        for synonyms in (REASONING_FIELDS, _SYSTEMS, ("tools", "functions")):
            if self._omit.intersection(synonyms):
                self._omit.update(synonyms)
        self.unread: set[str] = set()
        self.of_turns: set[str] = set()
        """The fields of messages that only a template can have a use for."""

    def chat(self, record: Any) -> Chat:
        fields = self._fields(record)
        names, has_turns = list(fields), bool(_first(fields, _TURNS))
        messages, reply = self._context(fields), _first(fields, _REPLIES)
        if not (has_turns or (messages and reply)):
            remedy = "Use dataset=preferences." if "chosen" in fields else CHAT_FORM
            raise BadChat(f"this is not a chat: {_has(names)}. {remedy}")
        # Turns in a prompt are only context, while those of Alpaca's history are trained on.
        first_reply = 0 if has_turns or "history" in names else len(messages)
        is_open = not self._is_legacy and messages and messages[-1]["role"] != "assistant"
        if reply and (is_open or not has_turns):
            messages += _turns(fields, reply, "assistant")
            reasoning = "" if self._is_legacy else reasoning_of(fields)
            if reasoning and messages[-1]["role"] == "assistant" and not reasoning_of(messages[-1]):
                messages[-1][REASONING_FIELDS[0]] = reasoning
        if not self._is_legacy:
            _refuse_undesirable(fields, is_trl_form="completion" in names)
        return self._finish(fields, _CHAT_FIELDS, first_reply, messages)[0]

    def preference(self, record: Any) -> list[Chat]:
        """Return the chosen and the rejected chat, whose replies follow their shared turns."""
        fields = self._fields(record)
        if not all(name in fields for name in _SIDES):
            raise BadChat(f"this is not a preference: {_has(fields)}. {PREFERENCE_FORM}")
        sides = [_turns(fields, name, "assistant") for name in _SIDES]
        if any(side and side[0]["role"] == "assistant" for side in sides):
            context = self._context(fields)
            sides = [
                side if side[: len(context)] == context and not self._is_legacy else context + side
                for side in sides
            ]
        chosen, rejected = sides
        pairs = zip(chosen[:-1], rejected[:-1], strict=False)
        shared = next(
            (index for index, (one, other) in enumerate(pairs) if one != other),
            min(len(chosen), len(rejected)) - 1,
        )
        if not any(message["role"] == "user" for message in chosen[: max(shared, 0)]):
            raise BadChat(f"'chosen' and 'rejected' do not answer one prompt. {PREFERENCE_FORM}")
        return self._finish(fields, _CONTEXT_FIELDS, shared, chosen, rejected)

    def prompt(self, record: Any) -> Chat:
        """Read a text, or a record of either kind without the reply that it may end in."""
        fields = {"prompt": record} if isinstance(record, str) else self._fields(record)
        names, messages = list(fields), self._context(fields)
        [chat] = self._finish(fields, _CONTEXT_FIELDS, len(messages), messages)
        while chat.messages and chat.messages[-1]["role"] == "assistant":
            chat.messages.pop()
        if all(message["role"] == "system" for message in chat.messages):
            raise BadChat(f"there is no prompt: {_has(names)}. Give 'prompt' or 'messages'.")
        return chat

    def _fields(self, record: Any) -> Fields:
        fields = fields_of(record, "the record")
        for name in self._omit:
            fields.pop(name, None)
        return fields

    def _context(self, fields: Fields) -> list[Message]:
        """Take the record's turns, but for those in a field of replies."""
        if name := _first(fields, _TURNS):
            return _messages(as_list(fields.pop(name), f"'{name}'"), name)
        if not (name := _first(fields, (*_PROMPTS, "input"))):
            return []
        prompt = _turns(fields, name, "user")
        for name in (*(() if self._is_legacy else _PROMPTS), *_INPUTS):
            if fields.get(name, "") != "" and len(prompt) == 1:
                so_far, text = (
                    prompt[0]["content"],
                    _turn(fields.pop(name), "user", name)["content"],
                )
                if name in _INPUTS or text.strip() not in so_far:
                    prompt[0]["content"] = "\n\n".join(filter(None, (so_far, text)))
        return _history(fields) + prompt

    def _finish(
        self, fields: Fields, known: Collection[str], first_reply: int, *sides: list[Message]
    ) -> list[Chat]:
        """Add the record's system turn and variables to each list of messages."""
        names = _SYSTEMS[:1] if self._is_legacy else _SYSTEMS
        system = next((name for name in names if fields.get(name)), None)
        variables, chats = _variables(fields), []
        for messages in sides:
            if len(messages) > MAX_MESSAGES:
                raise BadChat(f"it is over the limit of {MAX_MESSAGES:,} turns. Divide the chat.")
            context, rest = messages[:first_reply], messages[first_reply:]
            if system and not (messages and messages[0]["role"] == "system"):
                context.insert(0, _turn(fields[system], "system", system))
            context, rest = self._cleaned(context), self._cleaned(rest)
            chats.append(Chat(context + rest, _replies(context + rest, len(context)), variables))
        for name, value in fields.items():
            if name not in known:
                self.unread.add(name)
            elif not (self._is_legacy or _repeats(value, [*sides, *(c.messages for c in chats)])):
                raise BadChat(
                    f"its field '{name}' holds {shown(value)}, which is not in the chat that its "
                    f"other fields make. Put that into a turn, or add {name} to dataset.omit."
                )
        return chats

    def _cleaned(self, messages: list[Message]) -> list[Message]:
        """Apply `dataset.omit`, and give reasoning all the names that templates know it by."""
        cleaned, omit = [], self._omit
        for message in messages:
            if omit:
                if message["role"] == "system" and "system" in omit:
                    continue
                message = {name: one for name, one in message.items() if name not in omit - _OWN}
                if message["role"] == "assistant" and "reasoning" in omit:
                    message["content"] = split_reasoning(message)[1]
                if "tool_calls" in message and "text_beside_calls" in omit:
                    message = with_reasoning(message, split_reasoning(message)[0], "")
            if len(message) > len(_OWN):
                self.of_turns.update(message.keys() - _READ_HERE)
                if not self._is_legacy and (reasoning := reasoning_of(message)):
                    message = with_reasoning(message, reasoning, message["content"])
            cleaned.append(message)
        return cleaned


def _first(fields: Fields, names: Sequence[str]) -> str | None:
    for name in names:
        if name in fields:
            return name
    return None


def _has(names: Collection[str]) -> str:
    return f"its fields are {listed(list(names))}" if names else "it has no fields"


def _history(fields: Fields) -> list[Message]:
    messages = []
    for pair in as_list(fields.pop("history", None) or [], "'history'"):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise BadChat(f"'history' holds {shown(pair)}. Each item must be [prompt, reply].")
        messages += [_turn(pair[0], "user", "history"), _turn(pair[1], "assistant", "history")]
    return messages


def _turns(fields: Fields, name: str, role: str) -> list[Message]:
    """Take a field that holds either one text of that role, or messages."""
    value = fields.pop(name)
    if isinstance(value, list | dict):
        return _messages(as_list(value, name), name)
    return [_turn(value, role, name)]


def _turn(text: Any, role: str, name: str) -> Message:
    return as_message({"role": role, "content": text}, f"'{name}'")


def _messages(turns: list[Any], name: str) -> list[Message]:
    return [as_message(turn, f"turn {n} of '{name}'") for n, turn in enumerate(turns, start=1)]


def _replies(messages: list[Message], first: int) -> tuple[int, ...]:
    """Find the assistant's turns from `first` on that say something, answer something and count."""
    return tuple(
        index
        for index, message in enumerate(messages)
        if index >= max(first, 1)
        and message["role"] == "assistant"
        and message.get("weight", 1)
        and (message["content"].strip() or "tool_calls" in message)
    )


def _variables(fields: Fields) -> dict[str, Any]:
    options = parsed(fields.pop("chat_template_kwargs", {}), "'chat_template_kwargs'")
    if not isinstance(options, dict):
        raise BadChat(f"'chat_template_kwargs' is {shown(options)}, where a JSON object belongs.")
    tools = as_list(fields.pop("tools", None) or fields.pop("functions", None) or [], "'tools'")
    return options | (
        {"tools": [_as_tool(parsed(one, "a tool")) for one in tools]} if tools else {}
    )


def _as_tool(tool: Any) -> dict[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not (isinstance(function, dict) and function.get("name")):
        raise BadChat(f"'tools' holds {shown(tool)}. Each tool must be an object with a 'name'.")
    return tool if "function" in tool else {"type": "function", "function": tool}


def _refuse_undesirable(fields: Fields, *, is_trl_form: bool) -> None:
    """Unpaired preferences mark the replies that a model should learn to avoid."""
    marks = ("false", "0") if is_trl_form else ("false",)
    for name in ("label", "kto_tag"):
        if name in fields and str(fields[name]).strip().lower() in marks:
            raise BadChat(
                f"it has {name}={shown(fields[name])}, which marks a reply to avoid, and training "
                f"would teach that reply. Remove such records or, if '{name}' means something "
                f"else, add {name} to dataset.omit."
            )


def _repeats(value: Any, chats: Sequence[list[Message]]) -> bool:
    """Whether the chats say all that a field does, as when `prompt` copies the first turn."""
    said = [text for messages in chats for one in messages for text in _texts(one)]
    return all(any(text.strip() in one for one in said) for text in _texts(value))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.lstrip().startswith("["):  # A cell may hold turns.
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value) if '"role"' in value or '"from"' in value else value
    if isinstance(value, dict):
        names = ("content", "value", "text", *REASONING_FIELDS)
        value = [item for key, item in value.items() if key.lower() in names]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)
