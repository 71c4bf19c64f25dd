"""Keeps keys and tokens in the environment: out of configs, and out of whatever is logged or stored."""

import json
import logging
import os
import re
from collections.abc import Iterator
from typing import Any

from treadle.core.access import TOKEN_VARIABLE

logger = logging.getLogger(__name__)

_NAMES_VARIABLE = "TREADLE_SECRET_NAMES"
_SECRET_VARIABLE = re.compile(r"(API_?KEY|SECRET(_KEY)?|PASSWORD)$", re.IGNORECASE)
# A column has a key too, and a tokenizer has tokens. So under these names, words are taken for what they seem.
_DOUBTFUL_VARIABLE = re.compile(r"(KEY|TOKEN)$", re.IGNORECASE)
_LONG_PIECE = re.compile(r"[A-Za-z\d]{7,}")
_WORD = re.compile(r"[A-Z]?[a-z]{,15}|[A-Z]{,15}")
# Shorter values are placeholders such as "anything", which also occur in honest text. So do paths and numbers.
_KEY_SHAPE = re.compile(r"(?!/|[\d.]+$)[!-;=?-~]{16,}")
_URL_PASSWORD = re.compile(r"\w+://[^/:@]*:([^/]+)@")

_SECRET_SETTING = re.compile(r"(api[-_]?key|(access|auth|hf)[-_]token|authorization|password)$", re.IGNORECASE)
_BEARER = re.compile(r"(authorization: *)?bearer [!-~]{16,}", re.IGNORECASE)
_URL_WITH_LOGIN = re.compile(r"(\S*\+)?(https?://[^\s/?#]+@|\w+://[^\s/:@]*:[^\s/]+@)\S*", re.IGNORECASE)
_URL_WITH_KEY = re.compile(r"https?://\S*[?&]([\w-]*(api[-_]?key|token|secret|password)|key)=\S+", re.IGNORECASE)
_PASTED_KEY = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d).{24,}")

_variable_of: dict[str, str] = {}
"""For each secret that this process has seen, the environment variable that holds it."""
_warned_of: set[str] = set()


def learn_secrets(*variables: str) -> None:
    """Notes the values of `variables` and of those named like a secret, and the password in any that is a URL."""
    named = {TOKEN_VARIABLE, *variables, *os.environ.get(_NAMES_VARIABLE, "").split()}
    for name, value in os.environ.items():
        login = _URL_PASSWORD.match(value)
        secret = login[1] if login else value.strip() if name in named or _seems_secret(name, value) else ""
        if _KEY_SHAPE.fullmatch(secret):
            _variable_of[secret] = name


def secret_names() -> dict[str, str]:
    """For a child's environment, since its own config may not name every variable that holds a secret."""
    return {_NAMES_VARIABLE: " ".join(sorted(set(_variable_of.values())))}


def redact(text: str) -> str:
    for secret in _longest_first():
        text = text.replace(secret, "[key]")
    return text


def redact_data(text: str) -> str:
    """For what a model reads. Unlike a change to a log, this one could change a result, so it is logged."""
    for secret in _longest_first():
        if secret in text:
            text = text.replace(secret, "[key]")
            _warn_once(_variable_of[secret])
    return text


def redact_json(data: bytes) -> bytes:
    """Like `redact_data`."""
    for secret in _longest_first():
        if (spelt := json.dumps(secret)[1:-1].encode()) in data:
            data = data.replace(spelt, b"[key]")
            _warn_once(_variable_of[secret])
    return data


class RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


def secrets_in(table: dict[str, Any]) -> list[tuple[tuple[str | int, ...], str]]:
    """Where a config holds a secret, and what to do instead. The secret itself is never repeated."""
    texts = list(_texts(table, ()))
    learn_secrets(*(text for at, text in texts if at[-1] == "api_key_var"))
    return [(at, problem) for at, text in texts if (problem := _problem(str(at[-1]), text))]


def _seems_secret(name: str, value: str) -> bool:
    if _DOUBTFUL_VARIABLE.search(name) and not all(map(_WORD.fullmatch, _LONG_PIECE.findall(value))):
        return True
    return bool(_SECRET_VARIABLE.search(name))


def _warn_once(name: str) -> None:
    if name not in _warned_of:
        _warned_of.add(name)
        logger.warning("The value of %s is replaced by [key]. If it is no secret, rename that variable", name)


def _problem(key: str, text: str) -> str | None:
    advice = "A config is stored with its run, so keep secrets in environment variables, for api_key_var or env_vars"
    holder = next((name for secret, name in _variable_of.items() if secret in text), None)
    if key == "api_key_var":
        is_name = text.isidentifier() and (text in os.environ or not _PASTED_KEY.fullmatch(text))
        return None if is_name and not holder else "takes the name of an environment variable, not the key itself"
    if holder:
        return f"holds the value of {holder}. {advice}"
    if _URL_WITH_LOGIN.fullmatch(text) or _URL_WITH_KEY.fullmatch(text):
        return f"is a URL with credentials in it. {advice}"
    if _BEARER.fullmatch(text) or (_SECRET_SETTING.search(key) and _KEY_SHAPE.fullmatch(text)):
        return f"looks like a key. {advice}"
    return None


def _texts(value: Any, at: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], str]]:
    if isinstance(value, str):
        yield at, value
    elif isinstance(value, dict) or hasattr(type(value), "model_fields"):  # A block given as an object.
        for key, entry in dict(value).items():
            yield from _texts(entry, (*at, key))
    elif isinstance(value, list | tuple):
        for position, entry in enumerate(value):
            yield from _texts(entry, (*at, position))


def _longest_first() -> list[str]:
    """One secret may be the start of another."""
    return sorted(_variable_of, key=len, reverse=True)


learn_secrets()
