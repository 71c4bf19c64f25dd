"""The token that every server demands, and how a client finds it.

It is `TREADLE_TOKEN`, or else the user's own, from a file that only they can read. A loopback port may be anyone's, so
each server keeps a locked file beside that one, and a client sends the user's token only where such a lock is held.
"""

import fcntl
import hmac
import ipaddress
import os
import secrets
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from treadle.system.errors import UsageError

TOKEN_VARIABLE = "TREADLE_TOKEN"

_RUN_TOKEN_PREFIX = "treadle-run-"
_LOOPBACK_OF = {"localhost": ("127.0.0.1", "::1"), "0.0.0.0": ("127.0.0.1",), "::": ("::1",)}
_STALE_SECONDS = 24 * 3600


class OwnListener(NamedTuple):
    ip: str
    token: str


def shared_token() -> str:
    """Returns `TREADLE_TOKEN`, or "". It is stripped, since a value read from a file often ends in a newline."""
    return os.environ.get(TOKEN_VARIABLE, "").strip()


def make_run_token() -> str:
    """Makes a `TREADLE_TOKEN` for one run. Its prefix tells other nodes and pods that a launcher made it."""
    return _RUN_TOKEN_PREFIX + secrets.token_urlsafe(32)


def has_run_token() -> bool:
    """Returns True if a launcher made `TREADLE_TOKEN`. Such a token must never go to a server outside that run."""
    return shared_token().startswith(_RUN_TOKEN_PREFIX)


def token_file() -> Path:
    """Returns the path of the user's own token, which may not exist yet."""
    # `Path.home` raises for a container's user who has none, and who needs none with TREADLE_TOKEN.
    return _token_file_in(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))  # noqa: PTH111


def user_token() -> str:
    """Returns the user's own token, or "" if its file is missing, damaged or open to others."""
    try:
        return _read_token(token_file())
    except (OSError, UsageError):
        return ""


def required_token(host: str) -> str:
    """Returns the token that a server on `host` must demand. The user's own is made at its first use."""
    if token := shared_token():
        return token
    if not is_loopback(host):
        raise UsageError(
            f"a server on {host} can be reached from other machines, so it needs a shared secret: "
            f"set the environment variable {TOKEN_VARIABLE} here and for each client"
        )
    path = token_file()
    try:
        if not path.exists():
            _make_token(path)
        return _read_token(path)
    except OSError as error:
        raise _unusable_folder(error) from None


def is_token(given: str | bytes, token: str | bytes) -> bool:
    """Compares in constant time. An empty `token` matches nothing."""
    return bool(token) and hmac.compare_digest(_as_bytes(given), _as_bytes(token))


def wrong_token_message(server: str) -> str:
    """Returns what a server says to a request without its token."""
    return (
        f"{TOKEN_VARIABLE} is missing or differs from the {server}'s. If it was started without that variable, "
        "its token is in its user's ~/.local/state/treadle/token, or under their XDG_STATE_HOME"
    )


def derive_token(token: str | bytes, purpose: str) -> str:
    """Derives a token for one purpose, from which `token` cannot be worked out."""
    return hmac.new(_as_bytes(token), _as_bytes(purpose), "sha256").hexdigest()[:32]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".").rpartition(".")[2] == "localhost"


@contextmanager
def registered(token: str | bytes, *addresses: tuple[str, int]) -> Iterator[None]:
    """Tells the user's clients that this process has bound these addresses, and demands `token` there.

    Enter it before the first request is answered, and leave it before the sockets close.
    """
    with ExitStack() as stack:
        try:
            for host, port, *_ in addresses:
                for ip in _loopback_ips(host):
                    stack.enter_context(_holding(_lock_file(token, ip, port)))
        except OSError as error:
            # Clients are told any other token, so a pod with a read-only home can do without.
            if is_token(token, user_token()):
                raise _unusable_folder(error) from None
        yield


def own_listener(host: str, port: int) -> OwnListener | None:
    """Finds the user's own live server at this address, with its token. Call it anew for each request."""
    for ip in _loopback_ips(host):
        for token in (shared_token(), user_token()):
            if token and _is_held(_lock_file(token, ip, port)):
                return OwnListener(ip, token)
    return None


def _as_bytes(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="surrogateescape")


@lru_cache
def _token_file_in(state: str) -> Path:
    return Path("/", state, "treadle", "token")


def _make_token(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        with suppress(FileExistsError):  # Of servers that start together, all take the first one's.
            os.link(draft.name, path)


def _read_token(path: Path) -> str:
    found = path.stat()
    if found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise UsageError(f"other users have access to {path}. Delete it, and a new token is made")
    with path.open("rb", buffering=0) as file:
        token = file.read().decode(errors="replace").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise UsageError(f"{path} does not hold a token. Delete it, and a new one is made")
    return token


def _unusable_folder(error: OSError) -> UsageError:
    return UsageError(
        f"cannot keep a token in {token_file().parent}: {error.strerror}. "
        f"Set XDG_STATE_HOME to a folder of your own, or {TOKEN_VARIABLE} to a secret"
    )


@lru_cache
def _loopback_ips(host: str) -> tuple[str, ...]:
    with suppress(ValueError):
        if (ip := ipaddress.ip_address(host)).is_loopback:
            return (str(ip),)
    return _LOOPBACK_OF.get(host.lower(), ())


def _lock_file(token: str | bytes, ip: str, port: int) -> Path:
    """Names a server's lock file. Each machine has its own folder, since a cluster's machines share their homes."""
    return _lock_file_beside(token_file(), socket.gethostname(), token, f"listener {ip} {port}")


@lru_cache
def _lock_file_beside(path: Path, machine: str, token: str | bytes, purpose: str) -> Path:
    return path.with_name("listeners") / machine / derive_token(token, purpose)


@contextmanager
def _holding(path: Path) -> Iterator[None]:
    """Holds a lock on `path`, and clears stale files beside it. The lock ends with the process, even on SIGKILL."""
    token_file().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for other in path.parent.iterdir():
        with suppress(FileNotFoundError):
            if time.time() - other.stat().st_mtime > _STALE_SECONDS and not _is_held(other):
                other.unlink()
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        Path(draft).replace(path)
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        os.close(descriptor)


def _is_held(path: Path) -> bool:
    try:
        with path.open("rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
