"""Render a chat, and find the assistant's replies in the text, for any template.

A reply is what the chat up to that reply adds to the prompt for it. So it is exactly what the
model is to generate, and the template needs no marks.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from gacli.data.chat.audit import PROBE, TOOLS, Audit, LeftOut, appears
from gacli.data.chat.messages import (
    END_THINK,
    THINK,
    BadChat,
    Chat,
    Message,
    split_reasoning,
    with_reasoning,
)
from gacli.data.chat.template import ANOTHER_TEMPLATE, Template
from gacli.errors import UserError

Result = TypeVar("Result")

# The variables with which templates choose between replies with reasoning and without.
_SWITCHES = ("enable_thinking", "thinking")
_MARK, _ANCHOR = "zq7reasoning{}x", "zq7anchor"
_A_TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    },
}
_QUESTION = {"role": "user", "content": "Hello"}

WROTE_TAGS = (
    "The chat template does not show all reasoning, so gacli writes it into the replies, between "
    f"{THINK} and {END_THINK}. dataset.omit=[reasoning] trains on the answers alone."
)
SET_SWITCH = (
    "The chat template's enable_thinking is set for each reply, by whether it has reasoning. Set "
    "it in a prompt's chat_template_kwargs too."
)


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    """The characters that are trained on. They may reach past a text that was cut."""


class ReplyFinder:
    def __init__(
        self, template: Template, stop_texts: Sequence[str], *, is_legacy: bool = False
    ) -> None:
        """`stop_texts` are the tokens at which the model is known to stop.

        With `is_legacy`, for `dataset.legacy_reading`, the template's text is taken unchecked.
        """
        self._template, self._is_legacy, self._audit = template, is_legacy, Audit()
        self.notices: set[str] = set()
        tail = self._text_after({"role": "assistant", "content": PROBE})
        ends = [tail.index(stop) + len(stop) for stop in stop_texts if stop and stop in tail]
        end = min(ends, default=len(tail.rstrip()))
        self.end_of_turn, self._after_turn = tail[:end], tail[end:]
        if not self.end_of_turn:
            raise UserError(
                "The chat template puts no token after a reply, so the model could not learn to "
                f"stop. Add {{{{ eos_token }}}} there, or {ANOTHER_TEMPLATE}."
            )

    def _text_after(self, reply: Message) -> str:
        try:
            text = self._template.render([_QUESTION, reply], {})
        except BadChat as error:
            try:  # A template that is made for tools may fail without any.
                text = self._template.render([_QUESTION, reply], {"tools": [_A_TOOL]})
            except BadChat:
                raise UserError(f"Given one question and its answer, {error}") from error
        if PROBE not in text:
            raise UserError(
                "The chat template does not show the messages' 'content'. Correct it, or "
                f"{ANOTHER_TEMPLATE}."
            )
        return text.rpartition(PROBE)[2]

    def end_of_call(self) -> str | None:
        """Return the last characters of a turn with a tool call, if they are not `end_of_turn`."""
        call = {"id": "call00001", "type": "function", "function": {"name": PROBE, "arguments": {}}}
        try:
            tail = self._text_after({"role": "assistant", "content": "", "tool_calls": [call]})
        except UserError:
            return None
        return None if self.end_of_turn in tail else tail.rstrip()

    def prompt(self, chat: Chat) -> str:
        """Render a chat up to where the assistant's next turn begins."""
        chat, render = self._prepared(chat), partial(self._render, prompt=True)
        text = render(chat)
        # Templates drop the text beside past tool calls, and their results, once a reply follows.
        roles = [message["role"] for message in chat.messages]
        last = max((n for n, role in enumerate(roles) if role == "user"), default=0)
        needed = [n for n, role in enumerate(roles) if n >= last or role in ("system", "user")]
        try:
            self._require_shown(chat, [TOOLS, *needed], text, render, is_trained=False)
        except LeftOut as error:
            raise BadChat(f"{error.cause} The run keeps its template, so remove that.") from error
        return text

    def whole(self, chat: Chat, limit: int) -> Rendered:
        """Render a chat with every character trained on, and keep the first `limit` of them."""
        chat = self._prepared(chat)
        indices = range(len(chat.messages))
        replies = [index for index in indices if chat.messages[index]["role"] == "assistant"]

        def attempt(chat: Chat, tagged: Collection[int]) -> str:
            render = partial(self._render, tagged=tagged)
            text = render(chat)
            if replies[-1:] == [indices[-1]] and not self._shows_system(chat, text):
                render = partial(self._continued, tagged=tagged)
                text = render(chat)
            self._require_shown(chat, [TOOLS, *indices], text, render, is_trained=True)
            return text

        text = self._by_any_means(attempt, chat, replies)
        return Rendered(text[:limit], [(0, self._end(text))])

    def replies(self, chat: Chat, limit: int) -> list[Rendered]:
        """Render a chat's replies, usually in one text, of which `limit` characters are kept.

        Where a template rewrites a reply once later turns follow, as those that drop earlier
        reasoning do, that reply gets a text of its own.
        """
        chat = self._prepared(chat)
        texts: list[Rendered] = []
        for before, index in reversed(list(zip((-1, *chat.replies), chat.replies, strict=False))):
            part = Chat(chat.messages[: index + 1], (), chat.variables)
            attempt = partial(self._last_reply, new_turns=range(before + 1, index))
            text, start = self._by_any_means(attempt, part, [index])
            end = self._end(text)
            if not (texts and texts[-1].text.startswith(text[: min(end, limit)])):
                texts.append(Rendered(text[:limit], []))
            texts[-1].spans.append((start, end))
        return texts[::-1]

    def _last_reply(self, chat: Chat, tagged: Collection[int], new_turns: range) -> tuple[str, int]:
        """Return the text, and where its last reply starts. No earlier one checked `new_turns`."""
        prompt, index = self._prompt_for_last(chat), len(chat.messages) - 1
        text = self._continued(chat, tagged, prompt)
        system = [n for n in range(new_turns.start) if chat.messages[n]["role"] == "system"]
        context = [TOOLS, *system, *new_turns]
        self._require_shown(chat, context, prompt, self._prompt_for_last, is_trained=False)
        render = partial(self._render, tagged=tagged)
        self._require_shown(chat, [index], text[len(prompt) :], render, is_trained=True)
        return text, len(prompt)

    def _by_any_means(
        self, attempt: Callable[[Chat, Collection[int]], Result], chat: Chat, replies: Sequence[int]
    ) -> Result:
        """Try the template as it is, and then each way to make it take the replies' reasoning."""
        try:
            return attempt(chat, ())
        except BadChat as error:
            failure = error
        for changed, tagged in () if self._is_legacy else self._other_means(chat, replies):
            try:
                result = attempt(changed, tagged)
            except BadChat as error:
                # Once the reasoning shows, what still fails is the cause to name.
                failure = error if tagged and changed is chat else failure
                continue
            self.notices.update([WROTE_TAGS] * bool(tagged) + [SET_SWITCH] * (changed is not chat))
            return result
        raise failure

    def _other_means(self, chat: Chat, replies: Sequence[int]) -> Iterator[tuple[Chat, list[int]]]:
        """Yield the chat with the template's switch set, or the replies to write tags into."""
        thoughts = {index: split_reasoning(chat.messages[index])[0].strip() for index in replies}
        tagged = [index for index, reasoning in thoughts.items() if reasoning]
        chats = [chat]
        if _SWITCHES[1] in self._template.source and chat.variables.keys().isdisjoint(_SWITCHES):
            switches = dict.fromkeys(_SWITCHES, bool(tagged))
            chats.append(replace(chat, variables={**chat.variables, **switches}))
            yield chats[-1], []
        if len(tagged) > 1:  # The template may show that of the last turns in its own way.
            text = self._render(chat)
            tagged = [index for index in tagged if not appears(thoughts[index], text)]
        if tagged and self._template.takes_think_tags:
            yield from ((one, tagged) for one in chats)

    def _prepared(self, chat: Chat) -> Chat:
        """Move reasoning from think tags to the field in which the template looks for it."""
        if self._is_legacy or not self._template.reads_reasoning:
            return chat
        messages = [
            with_reasoning(one, *split_reasoning(one))
            if one["role"] == "assistant" and one["content"].lstrip().startswith(THINK)
            else one
            for one in chat.messages
        ]
        return replace(chat, messages=messages)

    def _render(self, chat: Chat, tagged: Collection[int] = (), *, prompt: bool = False) -> str:
        """The `tagged` replies get their reasoning afterwards, since the template might cut it."""
        if not tagged:
            return self._template.render(chat.messages, chat.variables, prompt=prompt)
        messages, thoughts = list(chat.messages), {}
        for index in (index for index in tagged if index < len(messages)):
            thoughts[index], answer = split_reasoning(messages[index])
            messages[index] = with_reasoning(messages[index], "", _MARK.format(index) + answer)
        text = self._template.render(messages, chat.variables, prompt=prompt)
        for index, reasoning in thoughts.items():
            before, found, after = text.rpartition(_MARK.format(index))
            for tag in (END_THINK, THINK):  # The template may have written empty tags itself.
                before = before.rstrip()[: -len(tag)] if before.rstrip().endswith(tag) else before
            text = (
                f"{before}{THINK}\n{reasoning.strip()}\n{END_THINK}\n\n{after}" if found else text
            )
        return text

    def _prompt_for_last(self, chat: Chat, tagged: Collection[int] = ()) -> str:
        return self._render(Chat(chat.messages[:-1], (), chat.variables), tagged, prompt=True)

    def _continued(self, chat: Chat, tagged: Collection[int], prompt: str | None = None) -> str:
        """Return the prompt for the chat's last reply, followed by that reply."""
        prompt = self._prompt_for_last(chat, tagged) if prompt is None else prompt
        text = self._render(chat, tagged)
        if text.startswith(prompt):
            return text
        # A finished chat may show its earlier turns in another way. Mistral's has no system text.
        *earlier, last, reply = chat.messages
        marked = replace(chat, messages=[*earlier, last | {"content": _ANCHOR}, reply])
        _, is_found, opening = self._prompt_for_last(marked, tagged).partition(_ANCHOR)
        finished = self._render(marked, tagged).partition(_ANCHOR)[2]
        if is_found and finished.startswith(opening):
            return prompt + finished.removeprefix(opening)
        raise _prompt_differs(*((opening, finished) if is_found else (prompt, text)), chat)

    def _shows_system(self, chat: Chat, text: str) -> bool:
        try:
            first = [0] if chat.messages[0]["role"] == "system" else []
            self._require_shown(chat, first, text, self._render, is_trained=True)
        except BadChat:
            return False
        return True

    def _require_shown(
        self,
        chat: Chat,
        indices: Iterable[int],
        text: str,
        render: Callable[[Chat], str],
        *,
        is_trained: bool,
    ) -> None:
        if not self._is_legacy:
            self._audit.require_shown(chat, indices, text, render, is_trained=is_trained)

    def _end(self, text: str) -> int:
        # A tool call may close with another token than a reply does.
        closes_as_usual = text.endswith(self.end_of_turn + self._after_turn)
        return len(text) - len(self._after_turn) if closes_as_usual else len(text.rstrip())


def _prompt_differs(prompt: str, text: str, chat: Chat) -> BadChat:
    same = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
    lacks_reasoning = THINK in prompt[-40:] and not split_reasoning(chat.messages[-1])[0].strip()
    remedy = "Give the reply its reasoning_content, or " if lacks_reasoning else "Instead, "
    return BadChat(
        f"the chat template prompts for turn {len(chat.messages)} with {prompt[same:][:40]!r} "
        f"where the finished chat has {text[same:][:40]!r}, so the reply cannot be told from its "
        f"prompt. {remedy}{ANOTHER_TEMPLATE}."
    )
