"""Keeps keys and tokens in the environment: out of configs, and out of whatever is logged or stored."""

import json
import logging
import os
import re
from collections.abc import Iterator
from functools import cache
from typing import Any
from urllib.parse import unquote

from treadle.system.access import TOKEN_VARIABLE, user_token

logger = logging.getLogger(__name__)

_NAMES_VARIABLE = "TREADLE_SECRET_NAMES"
_VARIANT = r"(_?\d+|_(PROD|PRODUCTION|STAGING|DEV|TEST|OLD|NEW|BACKUP|B64|BASE64))?$"
_SECRET_VARIABLE = re.compile(
    rf"(API_?KEYS?|SECRET(_ACCESS)?(_KEY)?|PASS(WORD|WD|PHRASE)|(^|_)PAT|_PWD){_VARIANT}", re.IGNORECASE
)
# A column has a key too, and a tokenizer has tokens. So under these names, words are taken for what they seem.
_DOUBTFUL_VARIABLE = re.compile(
    rf"(KEYS?|TOKENS?|_PASS|_PW|_AUTH|CREDENTIALS?|COOKIE){_VARIANT}|(^|_)(API_?KEY|PASSWORD|SECRET)_", re.IGNORECASE
)
# Keys that say who issued them are secrets under any name.
_ISSUED_KEY = re.compile(r"(gh[pousr]_|github_pat_|glpat-|hf_|sk-|xox[abprs]-)(?=.*[A-Za-z\d]{16})[\w-]{20,}")
_LONG_PIECE = re.compile(r"[A-Za-z\d]{7,}")
_WORD = re.compile(r"[A-Z]?[a-z]{,15}|[A-Z]{,15}")
_KEY_SHAPE = re.compile(r"(?!/|[\d.]+$)[!-;=?-~]{16,}")
# Short words are placeholders such as "anything", which also occur in honest text. So do numbers and special tokens.
_ORDINARY = re.compile(r".{,7}|[A-Za-z_ -]{,11}|[\d.]+|<.*>")
_URL_PASSWORD = re.compile(r"\w+://[^/:@]*:([^/]+)@")
# A URL's lone login or query, and a field of a connection string.
_INNER_KEY = re.compile(r"^https?://([^/:@]+)@|(?:key|token|secret|password|pwd|sig)=([^;&\s]+)", re.IGNORECASE)

_SECRET_SETTING = re.compile(r"(api[-_]?key|(access|auth|hf)[-_]token|authorization|password)$", re.IGNORECASE)
_BEARER = re.compile(r"(authorization: *)?bearer [!-~]{16,}", re.IGNORECASE)
_URL_WITH_LOGIN = re.compile(r"(\S*\+)?(https?://[^\s/?#]+@|\w+://[^\s/:@]*:[^\s/]+@)\S*", re.IGNORECASE)
_URL_WITH_KEY = re.compile(r"https?://\S*[?&]([\w-]*(api[-_]?key|token|secret|password)|key)=\S+", re.IGNORECASE)
_SECRET_HEADER = re.compile(r"auth|cookie|credential|jwt|key|passw|secret|signature|token", re.IGNORECASE)
_WITH_SCHEME = re.compile(r"(?:bearer|basic|token|api-?key) +(\S+)", re.IGNORECASE)
_PASTED_KEY = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d).{24,}")

_variable_of: dict[str, str] = {}
"""For each secret that this process has seen, the environment variable that holds it."""
_warned_of: set[str] = set()


def learn_secrets(*variables: str) -> None:
    """Notes the values of `variables` and of those named like a secret, and the keys in URLs and connection strings."""
    named = {TOKEN_VARIABLE, *variables, *os.environ.get(_NAMES_VARIABLE, "").split()}
    for name, value in os.environ.items():
        inner_keys = filter(_seems_random, (found[1] or found[2] for found in _INNER_KEY.finditer(value)))
        for secret in (*_secrets_of(name, value.strip(), is_named=name in named), *inner_keys):
            if not (_ORDINARY.fullmatch(secret) or _is_path(secret)):
                _variable_of[secret] = name
    if token := user_token():
        _variable_of[token] = TOKEN_VARIABLE


def secret_names() -> dict[str, str]:
    """Returns the variable that tells a child which variables hold secrets. Its own config may not name them all."""
    return {_NAMES_VARIABLE: " ".join(sorted(set(_variable_of.values())))}


def redact(text: str) -> str:
    """Replaces each known secret with `[key]`."""
    for secret in _longest_first():
        text = text.replace(secret, "[key]")
    return text


def redact_data(text: str) -> str:
    """Redacts text that a model reads, and warns once for each secret, since the change could alter a result."""
    for secret in _longest_first():
        if secret in text:
            text = text.replace(secret, "[key]")
            _warn_once(_variable_of[secret])
    return text


def redact_json(data: bytes) -> bytes:
    """Redacts encoded JSON, and warns as `redact_data` does."""
    for secret in _longest_first():
        for spelt in _json_spellings(secret):
            if spelt in data:
                data = data.replace(spelt, b"[key]")
                _warn_once(_variable_of[secret])
    return data


class RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


def secrets_in(table: dict[str, Any]) -> list[tuple[tuple[str | int, ...], str]]:
    """Returns each place where a config holds a secret, with advice that never repeats the secret."""
    texts = list(_texts(table, ()))
    learn_secrets(*(text for at, text in texts if _names_variable(at)))
    problems = [(at, _set_secret(at, text) or _secret_header(at, text) or _problem(at, text)) for at, text in texts]
    return [(at, problem) for at, problem in problems if problem]


def _names_variable(at: tuple[str | int, ...]) -> bool:
    """Returns True for a setting whose value is the name of the variable that holds a secret."""
    return at[-1] == "api_key_var" or at[-2:-1] == ("headers_from_env",)


def _secret_header(at: tuple[str | int, ...], text: str) -> str | None:
    """Returns the problem with an entry of a client's `headers` that is a credential, by its name or its value."""
    if at[-2:-1] != ("headers",) or at[-3:-2] not in ((), ("client",)) or re.fullmatch(r"\d{,7}|true|false", text):
        return None
    if not (_SECRET_HEADER.search(str(at[-1])) or _WITH_SCHEME.fullmatch(text) or _ISSUED_KEY.fullmatch(text)):
        return None
    return "looks like a secret, and a config is stored with its run. Name its environment variable in headers_from_env"


def _set_secret(at: tuple[str | int, ...], text: str) -> str | None:
    """Returns the problem with an entry of an `env_vars` table that would count as a secret in the environment."""
    if at[-2:-1] != ("env_vars",) or not isinstance(name := at[-1], str):
        return None
    parts = _secrets_of(name, text.strip(), is_named=False)
    if all(_ORDINARY.fullmatch(part) or _is_path(part) for part in parts):
        return None
    return (
        "looks like a secret, and a config is stored with its run. Export it where you launch, or use a pod's secrets"
    )


def _secrets_of(name: str, value: str, *, is_named: bool) -> list[str]:
    """Returns the parts of an environment variable's value that may be secrets."""
    if login := _URL_PASSWORD.match(value):
        return [login[1], unquote(login[1])]
    if is_named or _SECRET_VARIABLE.search(name) or _ISSUED_KEY.fullmatch(value) or "PRIVATE KEY-----" in value:
        parts = value.split(",") if name.upper().endswith("KEYS") else []
        # A server may quote a header's credential without the `Bearer` before it.
        return [value, *parts, *(found.groups() if (found := _WITH_SCHEME.fullmatch(value)) else ())]
    if _DOUBTFUL_VARIABLE.search(name):
        return [part for part in (value, *value.split(",")) if _seems_random(part)]
    return []


def _seems_random(text: str) -> bool:
    return bool(re.fullmatch(r"[!-;=?-~]{12,}", text)) and not all(map(_WORD.fullmatch, _LONG_PIECE.findall(text)))


def _is_path(text: str) -> bool:
    """Returns True if text starts with a folder of this machine or is a path of plain words, as no base64 key is."""
    if not (start := re.match(r"/[^/]+", text)):
        return False
    return os.path.lexists(start[0]) or bool(re.fullmatch(r"(/[a-z._-]{1,15}){2,}", text))


def _warn_once(name: str) -> None:
    if name not in _warned_of:
        _warned_of.add(name)
        logger.warning("The value of %s is replaced by [key]. If it is no secret, rename that variable", name)


def _problem(at: tuple[str | int, ...], text: str) -> str | None:
    """Returns what is wrong with a config's value, if it is or holds a secret."""
    advice = "A config is stored with its run, so keep secrets in environment variables, for api_key_var or env_vars"
    holder = next((name for secret, name in _variable_of.items() if secret in text), None)
    if _names_variable(at):
        is_name = text.isidentifier() and (text in os.environ or not _PASTED_KEY.fullmatch(text))
        return None if is_name and not holder else "takes the name of an environment variable, not the key itself"
    if holder:
        return f"holds the value of {holder}. {advice}"
    if _URL_WITH_LOGIN.fullmatch(text) or _URL_WITH_KEY.fullmatch(text):
        return f"is a URL with credentials in it. {advice}"
    if _BEARER.fullmatch(text) or (_SECRET_SETTING.search(str(at[-1])) and _KEY_SHAPE.fullmatch(text)):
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


@cache
def _json_spellings(secret: str) -> frozenset[bytes]:
    return frozenset(json.dumps(secret, ensure_ascii=only)[1:-1].encode(errors="replace") for only in (True, False))


def _longest_first() -> list[str]:
    """Returns the known secrets, longest first, since one may be the start of another."""
    return sorted(_variable_of, key=len, reverse=True)


learn_secrets()
