"""Encoding of records: msgpack with arrays as raw bytes for the wire, JSON with arrays as lists for files.

Nothing here can run code on decoding.
"""

from collections import UserList
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

import msgspec
import numpy as np

from treadle.core.experts import RoutedExperts
from treadle.core.kept_ids import KeptIds
from treadle.core.task import StoredTask, Task
from treadle.system.errors import UsageError
from treadle.system.limits import MAX_NESTING, TOO_DEEP, check_nesting

Ints = np.ndarray[Any, np.dtype[np.int32]]
Floats = np.ndarray[Any, np.dtype[np.float32]]
Bools = np.ndarray[Any, np.dtype[np.bool_]]

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format: int


def _to_builtin(value: Any) -> Any:
    if isinstance(value, Task):
        return value.model_dump(mode="json")
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, RoutedExperts | KeptIds):
        return None
    if isinstance(value, UserList):
        return value.data
    raise TypeError(f"a {type(value).__name__} cannot be stored; use text, numbers, lists and dicts")


def _to_wire(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        # The dtype travels as the extension code, so bytes are never read as another type.
        if value.ndim == 1 and value.dtype in _WIRE_DTYPES:
            return msgspec.msgpack.Ext(_WIRE_DTYPES.index(value.dtype), np.ascontiguousarray(value).data)
        return value.tolist()
    if isinstance(value, Task):
        # As JSON, since msgpack has no room for an answer over 64 bits.
        return msgspec.msgpack.Ext(_JSON_CODE, value.model_dump_json().encode())
    if isinstance(value, RoutedExperts):
        return msgspec.msgpack.Ext(_EXPERTS_CODE, value.to_bytes())
    if isinstance(value, KeptIds):
        return msgspec.msgpack.Ext(_KEPT_IDS_CODE, value.to_bytes())
    return _to_builtin(value)


def _from_extension(code: int, data: memoryview) -> Any:
    if 0 <= code < _ARRAY_CODES:
        try:
            return np.frombuffer(data, _WIRE_DTYPES[code]).copy()
        except ValueError:
            pass
    if code == _JSON_CODE:
        return msgspec.json.decode(data)
    if code == _EXPERTS_CODE:
        return RoutedExperts.from_bytes(data)
    if code == _KEPT_IDS_CODE:
        return KeptIds.from_bytes(data)
    raise msgspec.DecodeError(f"malformed array (type code {code}, {len(data)} bytes)")


def _from_builtin(kind: Any, value: Any) -> Any:
    # This runs for three arrays of every message, and reading or even hashing `kind` takes longer than all the rest.
    if type(value) is np.ndarray and (known := _ARRAY_KINDS.get(id(kind))) and value.dtype == known[1]:
        return value
    if kind in (object, RoutedExperts, KeptIds):  # msgspec checks the type of what is returned.
        return value
    if kind is Task:
        return StoredTask.model_validate(value)
    if get_origin(kind) is np.ndarray:
        dtype = get_args(get_args(kind)[1])[0]
        _ARRAY_KINDS[id(kind)] = kind, np.dtype(dtype)
        return _as_array(value, dtype)
    raise NotImplementedError(kind)


def _as_array(value: Any, dtype: type[np.generic]) -> np.ndarray:
    """Returns an array of `dtype`. Entries are checked, since numpy would read 1.5 as the token 1, and text as true."""
    if isinstance(value, np.ndarray):
        if value.dtype == dtype:
            return value
        value = value.tolist()
    try:
        with np.errstate(over="raise"):
            return np.asarray(msgspec.convert(value, _ENTRIES[dtype]), dtype)
    except (ArithmeticError, msgspec.ValidationError) as error:
        raise ValueError(f"not an array of {dtype.__name__}: {error}") from None


_WIRE_DTYPES = [np.dtype("<i4"), np.dtype("<f4"), np.dtype("?")]
_ARRAY_CODES = len(_WIRE_DTYPES)
_ARRAY_KINDS: dict[int, tuple[Any, np.dtype[Any]]] = {}
"""Each array field's annotation and dtype, by the annotation's id. Holding it keeps that id its own."""
_ENTRIES: dict[type[np.generic], Any] = {
    np.int32: list[int],
    np.float32: list[float | bool | None],  # JSON spells NaN as null.
    np.bool_: list[bool | Literal[0, 1]],
}
_PIECE_BYTES = 1 << 20
_JSON_CODE = 64
_EXPERTS_CODE = 65
_KEPT_IDS_CODE = 66
_WIRE_ENCODER = msgspec.msgpack.Encoder(enc_hook=_to_wire)
_JSON_ENCODER = msgspec.json.Encoder(enc_hook=_to_builtin)


@cache
def _wire_decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=_from_builtin, ext_hook=_from_extension)


@cache
def _json_decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind, dec_hook=_from_builtin)


def to_wire(record: Any) -> bytes:
    return _WIRE_ENCODER.encode(record)


def to_wire_in_pieces(record: msgspec.Struct, field: str, count: int, items: Iterable[Any]) -> Iterator[bytes]:
    """Yields the msgpack of `record` with `count` items in its list `field`. Each is taken only when it is needed."""
    others = {name: value for name, value in msgspec.structs.asdict(record).items() if name != field}
    # An empty list is the last byte. A header with a 32-bit length takes its place.
    piece = [to_wire({**others, field: []})[:-1] + b"\xdd" + count.to_bytes(4, "big")]
    size = 0
    for item in items:
        piece.append(to_wire(item))
        if (size := size + len(piece[-1])) >= _PIECE_BYTES:
            yield b"".join(piece)
            piece, size = [], 0
    if piece:
        yield b"".join(piece)


def from_wire(data: bytes | memoryview, kind: type[T]) -> T:
    """Decodes msgpack. Raises `msgspec.DecodeError` unless `data` is a valid `kind`."""
    return _decoded(_wire_decoder, kind, data)


def to_json(record: Any) -> bytes:
    return _JSON_ENCODER.encode(record)


def from_json(data: bytes | str, kind: type[T]) -> T:
    """Decodes JSON. Raises `msgspec.DecodeError` unless `data` is a valid `kind`."""
    return _decoded(_json_decoder, kind, data)


def from_stored_json(data: bytes, kind: type[T], newest_format: int, where: object) -> T:
    """Decodes a stored record. Its `format` is checked first, since a newer one may not fit `kind`."""
    if (found := from_json(data, _Versioned).format) > newest_format:
        raise UsageError(f"{where} has format {found}, from a newer Treadle; upgrade to read it")
    return from_json(data, kind)


def from_outside_json(data: bytes | str, kind: type[T]) -> T:
    """Decodes JSON that a model or a program wrote, within the limit on nesting. Raises `ValueError`."""
    value: Any = from_json(data, cast(Any, Any))  # `object` would go through the hook.
    brackets = data.count("{") + data.count("[") if isinstance(data, str) else data.count(b"{") + data.count(b"[")
    if brackets > MAX_NESTING:
        check_nesting(value)
    return msgspec.convert(value, kind)


def _decoded(decoder_for: Callable[[Any], Any], kind: type[T], data: bytes | memoryview | str) -> T:
    try:
        return cast(T, decoder_for(kind).decode(data))
    except RecursionError:
        raise msgspec.DecodeError(TOO_DEEP) from None
    except UnicodeError as error:
        raise msgspec.DecodeError(f"it holds text that is not UTF-8 ({error})") from None
