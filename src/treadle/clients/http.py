"""Requests to one peer, with a deadline, retries, and errors that name the peer."""

import asyncio
import logging
import os
import random
import re
import time
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from treadle.clients.config import ClientConfig
from treadle.clients.errors import ContextLengthError, FatalModelError, ModelError, NoSuchRoute
from treadle.core.codec import from_outside_json
from treadle.core.limits import MAX_ANSWER_BYTES, MIB
from treadle.core.secrets import learn_secrets, redact

logger = logging.getLogger(__name__)

_FIRST_BACKOFF_SECONDS = 0.5
_LONGEST_BACKOFF_SECONDS = 30
_SHOWN_CHARACTERS = 500

# No status sets these apart from other refusals, so they are known by what providers write.
_TOO_LONG = re.compile(
    r"context[ _](length|window|size)|(prompt|input) is too long|maximum model length|max_seq_len"
    r"|input token count.*exceeds",
    re.IGNORECASE | re.DOTALL,
)
_WRONG_KEY_OR_MODEL = re.compile(
    r"model_not_found|(invalid|unknown|no such) model|not a valid model|(invalid|incorrect)[ _]api[ _]key"
    r"|api key not valid|insufficient_quota|engine_unusable",
    re.IGNORECASE,
)


def open_session() -> aiohttp.ClientSession:
    """Unbounded, because callers bound their own episodes and a queue here would eat into deadlines."""
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar())


def read_key(config: ClientConfig) -> str | None:
    if config.api_key_var is None:
        return None
    if not config.api_key_var.isidentifier():
        raise FatalModelError("api_key_var takes the name of an environment variable, not the key itself")
    if not (key := os.environ.get(config.api_key_var, "").strip()):
        raise FatalModelError(f"the environment variable {config.api_key_var}, which api_key_var names, is not set")
    learn_secrets(config.api_key_var)
    return key


def base_url_of(config: ClientConfig, model: str) -> str:
    """Without a closing slash."""
    if config.base_url is None:
        raise FatalModelError(f"no endpoint is named for the model {model}: set its client.base_url")
    try:
        url = urlsplit(config.base_url)
        is_valid = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise FatalModelError(f"base_url must look like http://127.0.0.1:8000/v1, got {config.base_url!r}")
    return config.base_url.rstrip("/")


class Peer:
    def __init__(
        self, session: aiohttp.ClientSession, url: str, config: ClientConfig, key: str | None, content_type: str
    ) -> None:
        if key and not key.isprintable():
            raise FatalModelError(f"the key for {url} holds a line break or another control character")
        self.url = url
        self._session = session
        self._config = config
        self._key = key
        self._proxy = https_proxy(url)
        self._timeout = aiohttp.ClientTimeout(total=config.request_timeout)
        self._headers = {"Content-Type": content_type} | ({"Authorization": f"Bearer {key}"} if key else {})

    async def request(self, route: str, body: bytes | None = None, *, retry: bool = True) -> bytes:
        """POSTs `body`, or GETs if there is none. A missed deadline is never retried."""
        retries = self._config.max_retries if retry else 0
        attempt = 0
        while True:
            try:
                return await self._send(self.url + route, body)
            except _Transient as error:
                if attempt == retries:
                    raise ModelError(f"{error} (tried {attempt + 1} times)" if attempt else str(error)) from None
                if error.retry_after > self._config.request_timeout:
                    raise ModelError(
                        f"{error} (it asks for a wait of {error.retry_after:.0f} s, longer than request_timeout)"
                    ) from None
                backoff = min(_FIRST_BACKOFF_SECONDS * 2**attempt, _LONGEST_BACKOFF_SECONDS)
                wait = max(error.retry_after, backoff * random.uniform(0.5, 1))
                logger.debug("%s; trying again in %.1f s", error, wait)
            await asyncio.sleep(wait)
            attempt += 1

    def quote(self, body: bytes) -> str:
        """What the peer said, fit for a message. Some providers echo the key."""
        try:
            said = from_outside_json(body, dict)
            said = said.get("error", said)
            text = str(said["message"] if isinstance(said, dict) else said)
        except (ValueError, KeyError):
            text = body.decode(errors="replace")
        if self._key:
            text = text.replace(self._key, "[key]")
        return " ".join(redact(text).split())[:_SHOWN_CHARACTERS]

    async def _send(self, url: str, body: bytes | None) -> bytes:
        method = "GET" if body is None else "POST"
        try:
            # A redirect would send the prompt somewhere that the user did not name.
            async with self._session.request(
                method,
                url,
                data=body,
                headers=self._headers,
                timeout=self._timeout,
                proxy=self._proxy,
                allow_redirects=False,
            ) as response:
                answer = await _read_answer(url, response)
        except TimeoutError:
            raise ModelError(f"{url} did not answer in {self._config.request_timeout:g} s (request_timeout)") from None
        except aiohttp.ClientSSLError as error:
            raise FatalModelError(f"no secure connection to {url}: {error}") from None
        except aiohttp.ClientResponseError:  # Its text would show the request's headers.
            raise _Transient(f"{url} did not answer in HTTP") from None
        except aiohttp.ClientError as error:
            raise _Transient(f"cannot reach {url}: {error}") from None
        if response.status >= 300:
            raise self._refusal(url, response, answer)
        return answer

    def _refusal(self, url: str, response: aiohttp.ClientResponse, body: bytes) -> Exception:
        status, text = response.status, body.decode(errors="replace")
        message = f"{url} answered {status}: {self.quote(body)}"
        if status < 400:
            return FatalModelError(f"{url} redirects to {response.headers.get('Location')}; correct base_url")
        if status in (401, 403):
            advice = "Check the key" if self._key else "No key was sent; name its variable in api_key_var"
            return FatalModelError(f"{message} ({advice}.)")
        if status in (404, 405):
            kind = NoSuchRoute if status == 404 else FatalModelError
            return kind(f"{message} (Check the model's name, and base_url, which usually ends in /v1.)")
        if status == 402 or (status < 500 and _WRONG_KEY_OR_MODEL.search(text)):
            return FatalModelError(message)
        if status in (408, 429) or status >= 500:
            return _Transient(message, _seconds_until(response.headers.get("Retry-After", "0")))
        return ContextLengthError(message) if _TOO_LONG.search(text) else ModelError(message)


class _Transient(Exception):
    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


async def _read_answer(url: str, response: aiohttp.ClientResponse) -> bytes:
    chunks, size = [], 0
    async for chunk in response.content.iter_any():
        chunks.append(chunk)
        size += len(chunk)
        if max(size, response.content_length or 0) > MAX_ANSWER_BYTES:
            raise ModelError(f"the answer of {url} is over the limit of {MAX_ANSWER_BYTES // MIB} MiB")
    return b"".join(chunks)


def https_proxy(url: str) -> str | None:
    """Looked up once: aiohttp's `trust_env` would do it on each request, and send what is in ~/.netrc too."""
    parts = urlsplit(url)
    proxy = getproxies().get("https") if parts.scheme == "https" else None
    return proxy if proxy and not proxy_bypass(parts.netloc) else None


def _seconds_until(retry_after: str) -> float:
    """The header holds seconds or a date."""
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        return float(retry_after)
    try:
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    except ValueError:
        return 0
