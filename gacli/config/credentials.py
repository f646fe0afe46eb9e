"""Keeps passwords and tokens out of a config, which is stored, shown and uploaded."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from gacli.errors import UserError
from gacli.safe_text import is_token, secrets_in


def refuse_credentials(config: BaseModel, saved: BaseModel | None = None) -> None:
    """Refuse a secret in any key, unless the run's `saved` config has it already."""
    stored = set(_texts(saved.model_dump(mode="json"))) if saved else set()
    for key, text in _texts(config.model_dump(mode="json")):
        # MLflow's server takes no query, so whatever stands there is for a gateway.
        has_query = key == "tracker.uri" and text.lower().startswith("http") and "?" in text
        if (has_query or secrets_in(text) or is_token(text)) and (key, text) not in stored:
            remedy = (
                "Put the address in MLFLOW_TRACKING_URI instead."
                if key == "tracker.uri"
                else "Leave it out, and have the code that needs it read it from the environment."
            )
            raise UserError(
                f"{key} holds a password or a token, which config.yaml and the report would show. "
                + remedy
            )


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Every string in nested keys and lists, with its dotted key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(item, f"{key}.{name}".lstrip("."))
