"""Makes text safe to show or store: no secret in it, and nothing that a terminal would act on.

Errors, notices and the lines of a log all pass through `shown`.
"""

import os
import re
from collections.abc import Iterable, Mapping
from urllib.parse import parse_qsl, quote, unquote

HIDDEN = "***"
# A shorter secret is hidden only inside a URI, since elsewhere it may be an ordinary word.
SHORTEST_BARE_SECRET = 8

# Control characters other than tab and newline, and those that reverse the direction of text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SECRET_VARIABLE = re.compile(r"(?:^|_)(?:TOKEN|PASS(?:WORD|WD)?|SECRET|KEY)$|PASSWORD$", re.I)
_SECRET_PARAMETER = (
    r"[\w.-]{0,64}?(?:pass(?:word|wd)?|pwd|token|secret|(?<!ssl)key|sig(?:nature)?"
    r"|auth(?:orization)?|credentials?|jwt|odbc_connect)"
)


def _uri_patterns(ends: str) -> list[re.Pattern[str]]:
    """Patterns whose only group is a secret. A URI ends at any of the characters in `ends`."""
    patterns = [
        # A user without a password is a token on the web, and only a name in a database.
        rf"https?://([^:/?{ends}]{{1,4096}})(?::(?:x-oauth-basic)?)?@",
        # A password runs to the last @, since users leave its own @, / and # unescaped.
        rf"://[^:/?\[{ends}]{{0,256}}:([^{ends}]{{1,4096}})@",
        # A whole URI, percent-encoded.
        rf"%3A%2F%2F[\w.-]{{0,256}}%3A([^&{ends}]{{1,4096}})%40",
        rf"[?&#;]{_SECRET_PARAMETER}=([^&{ends}]+)",
    ]
    return [re.compile(pattern, re.I) for pattern in patterns]


_IN_TEXT, _IN_VALUE = _uri_patterns(r'\s"<>'), _uri_patterns(r"\n")


def shown(text: str, environment: Mapping[str, str] = os.environ) -> str:
    """The text with its secrets hidden and its control characters escaped."""
    return escape_controls(redact(text, environment))


def escape_controls(text: str) -> str:
    r"""Write each character that a terminal would act on as Python does, such as `\x1b`."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


def secrets_in(value: str) -> list[str]:
    """The passwords and tokens in a value that is a URI. Any other value has none."""
    if not re.match(r"\s*[\w+.:-]{1,64}(?:://|%3A%2F%2F)", value, re.I):
        return []
    return [secret for pattern in _IN_VALUE for secret in pattern.findall(value)]


def is_token(value: str) -> bool:
    """Whether the value is long and is that of a secret variable, as `${oc.env:HF_TOKEN}` gives."""
    names = (name for name, own in os.environ.items() if own == value)
    return bool(re.fullmatch(r"[\w+/=.-]{16,}", value)) and any(map(_SECRET_VARIABLE.search, names))


def redact(text: str, environment: Mapping[str, str] = os.environ) -> str:
    """Hide the secrets of each URI in the text, and those of the environment wherever they are."""
    for secret in _secrets_of(environment):
        if secret in text:
            text = text.replace(f":{secret}@", f":{HIDDEN}@")
            if len(secret) >= SHORTEST_BARE_SECRET:
                text = re.sub(rf"(?<![a-zA-Z]){re.escape(secret)}(?![a-zA-Z])", HIDDEN, text)
    for pattern in _IN_TEXT:
        text = pattern.sub(_hide_group, text)
    return text


def _hide_group(match: re.Match[str]) -> str:
    # Punctuation after a URI belongs to the sentence around it.
    end = match.start(1) + len(match[1].rstrip("'`).,:\\") or match[1])
    end = end if match.end(1) == match.end() else match.end(1)
    text = match.string
    return text[match.start() : match.start(1)] + HIDDEN + text[end : match.end()]


def _secrets_of(environment: Mapping[str, str]) -> Iterable[str]:
    """Each secret as it is written, decoded and encoded. The longest come first."""
    found: list[str] = []
    for name, value in environment.items():
        if _SECRET_VARIABLE.search(name):
            found.append(value)
        elif "://" in value:
            found += secrets_in(value)
            found += [text for _, text in parse_qsl(value.partition("?")[2])]
    forms = {form for one in found for form in (one, unquote(one), quote(one, safe=""))}
    return sorted(filter(None, forms), key=len, reverse=True)
