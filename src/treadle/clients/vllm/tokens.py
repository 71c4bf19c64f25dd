"""Exact token ids through vLLM, with or without images.

vLLM takes one marker for each image and writes the image's tokens itself. So ours are folded back into markers, and
the prompt that it reports must be ours, token for token.
"""

import asyncio
import base64
from typing import Any

from treadle.clients.errors import FatalModelError, ModelError
from treadle.clients.vllm.api import Connection, Generated
from treadle.core.images import Images

_ROUTE = "/inference/v1/generate"


class TokenRoute:
    def __init__(self, server: Connection) -> None:
        self._server = server
        self._margins: tuple[int, int] | None = None
        """How many tokens vLLM writes before an image's first placeholder, and after its last."""
        self._measuring = asyncio.Lock()

    async def ask(
        self, model: str, token_ids: list[int], images: Images | None, sampling: dict[str, Any], salt: str | None = None
    ) -> Generated:
        body = {"model": model, "token_ids": token_ids, "cache_salt": salt}
        if not (images and images.spans):
            return await self._send(body, sampling)
        parts = [_part(images.files[span.digest]) for span in images.spans]
        marker = token_ids[images.spans[0].start]
        before, after = await self._measure(model, marker, parts[0])
        folded = list(token_ids)
        for span in reversed(images.spans):
            folded[span.start - before : span.end + after] = [marker]
        answer = await self._send(body | {"token_ids": folded} | _showing(parts), sampling)
        if answer.prompt_token_ids != token_ids:
            raise FatalModelError(
                f"vLLM at {self._server.url} writes an image as other tokens than the trainer does. It knows no "
                '"detail": "low", and must use the model\'s own image settings; the built-in engine takes any'
            )
        return answer

    async def _measure(self, model: str, marker: int, part: dict[str, str]) -> tuple[int, int]:
        async with self._measuring:
            if self._margins is None:
                body = {"model": model, "token_ids": [marker], **_showing([part])}
                try:
                    written = (await self._send(body, {"max_tokens": 1})).prompt_token_ids or []
                except ModelError as error:
                    raise type(error)(f"cannot send this model's images to vLLM among exact ids: {error}") from None
                if marker not in written:
                    raise FatalModelError(f"vLLM at {self._server.url} does not report an image's tokens")
                self._margins = written.index(marker), written[::-1].index(marker)
            return self._margins

    async def _send(self, body: dict[str, Any], sampling: dict[str, Any]) -> Generated:
        return await self._server.ask(_ROUTE, body | {"sampling_params": sampling | {"detokenize": False}}, Generated)


def _showing(parts: list[dict[str, str]]) -> dict[str, Any]:
    return {"content_parts": parts, "return_token_ids": True}


def _part(file: bytes) -> dict[str, str]:
    """vLLM goes by the file's contents, whatever type the URL names."""
    return {"type": "image_url", "url": f"data:image/png;base64,{base64.b64encode(file).decode()}"}
