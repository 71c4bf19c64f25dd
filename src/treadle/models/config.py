"""The [model] block."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field

from treadle.core.config import Config


class ModelConfig(Config):
    misplaced: ClassVar[Mapping[str, str]] = {
        "impl": "has no counterpart here; every model runs on its unmodified transformers code",
        "seq_len": "is the top-level seq_len here",
    }

    name: str = Field(min_length=1)
    """A Hugging Face hub id, or a folder that from_pretrained loads."""
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    """cpu, cuda, cuda:N or mps. auto is cuda where there is one, and otherwise cpu."""
