"""The [inference] block."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import Field

from treadle.core.config import Config


class InferenceConfig(Config):
    misplaced: ClassVar[Mapping[str, str]] = {
        "model": "the model is named once, in the top-level [model] table",
        "server": "set host and port directly in [inference]",
    }

    backend: Literal["builtin"] = "builtin"
    """What generates tokens."""
    shared: bool = True
    """In training, run the engine in the trainer's process on the same weights. Otherwise it has its own of both."""
    host: str = "127.0.0.1"
    """Where the engine listens. Anything but loopback needs TREADLE_TOKEN to be set."""
    advertise_host: str | None = Field(None, pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$|^[0-9A-Fa-f:]*:[0-9A-Fa-f:.]+$")
    """The name or IP address at which env servers on other machines reach the engine."""
    port: int | None = Field(None, ge=0, le=65535)
    """Unset, it is a free port in a training run and 8000 for `treadle inference`."""
    cache_tokens: int | None = Field(None, ge=2)
    """The most tokens in the KV cache, where a shared prefix counts once. Unset: what fits on a GPU, else 32768."""
    cache_memory_share: float = Field(0.8, gt=0, lt=1)
    """With cache_tokens unset, the share of a GPU's free memory that the KV cache takes."""
    max_batch_requests: int = Field(256, ge=1)
    """The most requests that run at once. The rest wait their turn."""
    max_batch_tokens: int = Field(1024, ge=1)
    """The most tokens in one forward pass. A longer prompt is read over several."""
    batch_wait: float = Field(0.005, ge=0)
    """An idle engine starts once no request has arrived for this many seconds, so that a burst shares one pass."""
    pause_timeout: float = Field(600, gt=0)
    """Seconds that a weight update or a shutdown waits for the forward pass in progress."""
