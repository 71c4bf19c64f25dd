"""The HTTP client: a deadline for each request, retries, a throttle for rate limits, and the user's token."""

import asyncio
import logging
import math
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp import ClientHandlerType, ClientRequest, ClientResponse

from treadle.system.access import own_listener
from treadle.system.limits import MAX_ANSWER_BYTES, MIB
from treadle.system.stopwatch import queueing, within

logger = logging.getLogger(__name__)

_FIRST_BACKOFF_SECONDS = 0.5
_LONGEST_BACKOFF_SECONDS = 30

# For each of max_retries, how long an endpoint may answer nothing but rate limits. The first outlasts a limit per
# minute by default. The second is for one that is known to serve, and may be busy with other workers' long replies.
_PATIENCE_SECONDS = 18
_LONG_PATIENCE_SECONDS = 120

_BACK_OFF_TO = 0.8  # Below what the endpoint took, so that other processes on the same key get their turn.
_SHORTEST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5
_FORGET_SECONDS = 60

_NO_TIMEOUT = aiohttp.ClientTimeout()

T = TypeVar("T")
Around = Callable[[Awaitable[Any]], Awaitable[Any]] | None
"""Wraps the wait for each try's answer."""


class HttpError(Exception):
    """A request failed and will not be tried again. With `is_fatal`, every later one would fail too."""

    def __init__(self, message: str, *, is_fatal: bool = False) -> None:
        super().__init__(message)
        self.is_fatal = is_fatal


class TransientError(Exception):
    """One try failed, and another may succeed. `wait` is the seconds that the server asks for first."""

    def __init__(self, message: str, wait: float = 0) -> None:
        super().__init__(message)
        self.wait = wait


class RateLimited(TransientError):
    """The server wants fewer requests. `is_busy` means that it has said that it is serving others."""

    def __init__(self, message: str, wait: float, is_busy: bool) -> None:
        super().__init__(message, wait)
        self.is_busy = is_busy


def open_session(socket: str | None = None, **pool: Any) -> aiohttp.ClientSession:
    """Opens a session over TCP or a Unix `socket`. `pool` holds settings of aiohttp's connector.

    Connections are unbounded, since a queue here would eat into deadlines. aiohttp's own timeout is off, since its
    wall clock would count the time in other episodes' sync hooks.
    """
    connector = aiohttp.UnixConnector(socket, limit=0, **pool) if socket else aiohttp.TCPConnector(limit=0, **pool)
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar(), timeout=_NO_TIMEOUT)


@dataclass
class HttpClient:
    """Sends requests to one server, with a deadline for each try. Its rate limits slow all of them down."""

    session: aiohttp.ClientSession
    headers: dict[str, str]
    _: KW_ONLY
    timeout: float
    max_retries: int
    proxy: str | None
    presents_token: bool
    """Whether to send the user's token if the server is one of their own."""

    def __post_init__(self) -> None:
        self._throttle = Throttle()
        self._has_warned = False

    async def request(
        self, url: str, body: bytes | None, read: Callable[[ClientResponse, bytes], T], *, retry: bool, around: Around
    ) -> T:
        """POSTs `body`, or GETs without one, and returns `read(response, its body)`. Raises `HttpError`.

        A lost connection is retried, as is a `TransientError` from `read`. A missed deadline never is.
        """
        retries = self.max_retries if retry else 0
        late = partial(HttpError, f"{url} did not answer in {self.timeout:g} s (request_timeout)")
        failures = rate_limits = 0
        first_limited = 0.0
        while True:
            await self._throttle.acquire(first=bool(failures or rate_limits))
            try:
                sending = self._send(url, body)
                result = read(*await within(self.timeout, around(sending) if around else sending, late))
                self._throttle.succeeded()
                return result
            except TransientError as error:
                if error.wait > self.timeout:
                    asked = f"it asks for a wait of {error.wait:.0f} s, longer than request_timeout"
                    raise HttpError(f"{error} ({asked})") from None
                if isinstance(error, RateLimited):
                    rate_limits += 1
                    first_limited = first_limited or time.monotonic()
                    is_overdue = time.monotonic() - first_limited > self.timeout
                    goes_on = not (rate_limits > retries and is_overdue) and self._slow_down(error, retries)
                else:
                    failures += 1
                    goes_on = failures <= retries
                tries = failures + rate_limits
                if not goes_on:
                    raise HttpError(f"{error} (tried {tries} times)" if tries > 1 else str(error)) from None
                backoff = min(_FIRST_BACKOFF_SECONDS * 2 ** min(tries - 1, 16), _LONGEST_BACKOFF_SECONDS)
                wait = max(error.wait, backoff * random.uniform(0.5, 1))
                logger.debug("%s; trying again in %.1f s", error, wait)
            finally:
                self._throttle.release()
            with queueing(is_bounded=True):
                await asyncio.sleep(wait)

    def _slow_down(self, error: RateLimited, retries: int) -> bool:
        """Holds all requests back after a rate limit. Returns False once the server has served none for too long."""
        limited_for = self._throttle.rate_limited()
        is_serving = self._throttle.has_served or error.is_busy
        patience: float = retries * (_LONG_PATIENCE_SECONDS if is_serving else _PATIENCE_SECONDS)
        patience = max(min(patience, self.timeout), retries * error.wait)
        if self._throttle.rate_limits > retries and limited_for >= patience:
            return False
        self._throttle.pause(error.wait)
        if not self._has_warned:
            self._has_warned = True
            logger.warning("Slowing down to the endpoint's rate limit: %s", error)
        return True

    async def _send(self, url: str, body: bytes | None) -> tuple[ClientResponse, bytes]:
        try:
            async with self.session.request(
                "GET" if body is None else "POST",
                url,
                data=body,
                headers=self.headers,
                timeout=_NO_TIMEOUT,  # A user's own session may have one.
                proxy=self.proxy,
                allow_redirects=False,  # A redirect would send the prompt somewhere that the user did not name.
                middlewares=(present_token,) if self.presents_token else (),
            ) as response:
                answer = bytearray()
                async for chunk in response.content.iter_any():
                    answer += chunk
                    if max(len(answer), response.content_length or 0) > MAX_ANSWER_BYTES:
                        raise HttpError(f"the answer of {url} is over the limit of {MAX_ANSWER_BYTES // MIB} MiB")
                return response, bytes(answer)
        except aiohttp.ClientSSLError as error:
            raise HttpError(f"no secure connection to {url}: {error}", is_fatal=True) from None
        except aiohttp.ClientResponseError:  # Its text would show the request's headers.
            raise TransientError(f"{url} did not answer in HTTP") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise TransientError(f"cannot reach {url}: {error}") from None


class Throttle:
    """A semaphore that is unbounded until the first rate limit.

    A rate limit lowers the bound to under what is in flight, and pauses new requests until one succeeds or the pause
    ends. Each bound's worth of successes raises it, by a step that doubles until the next rate limit.
    """

    def __init__(self) -> None:
        self.limit = math.inf
        self.has_served = False
        self.rate_limits = 0
        """Rate limits since the last success."""
        self._in_flight = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._successes, self._step = 0, 1
        self._limited_since = self._paused_until = 0.0
        self._pause: asyncio.TimerHandle | None = None

    async def acquire(self, *, first: bool = False) -> None:
        """Waits for a turn, in order of arrival or ahead of the others. `release` must follow.

        The wait counts toward none of the caller's deadlines.
        """
        if not self._waiting and self._has_room():
            self._in_flight += 1
            return
        turn = asyncio.get_running_loop().create_future()
        (self._waiting.appendleft if first else self._waiting.append)(turn)
        self._admit()
        try:
            with queueing(is_bounded=True):
                await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # It was given its turn just before.
                self.release()
            raise

    def release(self) -> None:
        self._in_flight -= 1
        self._admit()

    def succeeded(self) -> None:
        """Records a success, which ends a pause and may raise the bound. Call it before `release`."""
        self.has_served, self.rate_limits = True, 0
        self._end_pause()
        if self._waiting:  # A bound that nothing presses on has not been tested.
            self._successes += 1
            if self._successes >= self.limit:
                self.limit += self._step
                self._successes, self._step = 0, 2 * self._step

    def rate_limited(self) -> float:
        """Lowers the bound, and returns the seconds for which all requests have been limited. Call before `release`."""
        now = time.monotonic()
        if not self.rate_limits or now > self._paused_until + _FORGET_SECONDS:
            self.rate_limits, self._limited_since = 0, now
        self.rate_limits += 1
        self._paused_until = max(self._paused_until, now)
        self.limit = min(self.limit, max(1, int((self._in_flight - 1) * _BACK_OFF_TO)))
        self._successes, self._step = 0, 1
        return now - self._limited_since

    def pause(self, at_least: float) -> None:
        """Holds back new requests, for longer the longer that the server has served none."""
        now = time.monotonic()
        backoff = min(_SHORTEST_PAUSE_SECONDS + (now - self._limited_since) / 2, _LONGEST_PAUSE_SECONDS)
        seconds = max(at_least, backoff * random.uniform(0.5, 1))
        if self._pause:
            self._pause.cancel()
            seconds = max(seconds, self._paused_until - now)
        self._paused_until = now + seconds
        self._pause = asyncio.get_running_loop().call_later(seconds, self._end_pause)

    def _end_pause(self) -> None:
        if self._pause:
            self._pause.cancel()
            self._pause = None
            self._admit()

    def _has_room(self) -> bool:
        return self._pause is None and self._in_flight < self.limit

    def _admit(self) -> None:
        while self._waiting and self._has_room():
            turn = self._waiting.popleft()
            if not turn.cancelled():
                self._in_flight += 1
                turn.set_result(None)


async def present_token(request: ClientRequest, send: ClientHandlerType) -> ClientResponse:
    """An aiohttp middleware that adds the token to requests for the user's own Treadle servers, and to no others."""
    had_token = _add_token(request)
    response = await send(request)
    # The server may have come up between the look and the connection. It did nothing with a request that it refused.
    if response.status == 401 and not had_token and _add_token(request):
        response.close()
        return await send(request)
    return response


def _add_token(request: ClientRequest) -> bool:
    url = request.url
    listener = own_listener(url.host or "", url.port or 0) if url.scheme == "http" else None
    if listener:
        request.url = url.with_host(listener.ip)  # `localhost` has two addresses, and the other may be someone else's.
        request.headers["Authorization"] = f"Bearer {listener.token}"
    return listener is not None


def https_proxy(url: str) -> str | None:
    """Returns the environment's proxy for `url`. aiohttp's `trust_env` would also send what is in ~/.netrc."""
    parts = urlsplit(url)
    proxy = getproxies().get("https") if parts.scheme == "https" else None
    return proxy if proxy and not proxy_bypass(parts.netloc) else None
