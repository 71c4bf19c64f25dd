"""`treadle inference`: serves one model with the built-in engine."""

from typing import TYPE_CHECKING

from pydantic import Field

from treadle.cli.arguments import parse_command
from treadle.core.config import Config, to_table, validate
from treadle.core.config_files import dump_toml
from treadle.core.errors import require_extra
from treadle.inference.config import InferenceConfig
from treadle.models.config import ModelConfig

if TYPE_CHECKING:
    from treadle.inference.engine import Engine

_DEFAULT_PORT = 8000


class InferenceCommandConfig(Config):
    model: ModelConfig
    inference: InferenceConfig = Field(default_factory=InferenceConfig)
    seq_len: int | None = Field(None, ge=2)
    """The most tokens in a prompt and its reply. Unset, it is all that the model and the cache can hold."""
    verbose: bool = False
    """Write debug logs."""


def main(argv: list[str]) -> None:
    invocation = parse_command(
        argv,
        InferenceCommandConfig,
        prog="treadle inference",
        about="Serve a model with the built-in engine: OpenAI chat completions, and token routes for training.",
        short={"-m": "model.name", "--port": "inference.port", "--host": "inference.host", "-v": "verbose"},
        launch_flags=False,
    )
    config = validate(InferenceCommandConfig, {"model": {}} | invocation.table)
    if invocation.dry_run:
        print(dump_toml(to_table(config)), end="")
    else:
        _run(config)


def _run(config: InferenceCommandConfig) -> None:
    require_extra("train", "torch", "treadle inference")
    from treadle.core.processes import run_async, setup_logging
    from treadle.inference.server import required_token

    setup_logging(config.verbose)
    required_token(config.inference.host)  # A refusal should not wait for the model to load.

    from treadle.inference.engine import Engine
    from treadle.models.loading import load_model

    engine = Engine(load_model(config.model), config.inference, max_seq_len=config.seq_len)
    try:
        run_async(_serve(engine, config.inference))
    finally:
        engine.close()


async def _serve(engine: "Engine", config: InferenceConfig) -> None:
    import asyncio

    from treadle.inference.local import announcement
    from treadle.inference.server import serve_engine

    async with serve_engine(engine, config.host, _DEFAULT_PORT if config.port is None else config.port) as base_url:
        print(announcement(engine.policy.name, base_url), flush=True)
        await asyncio.Event().wait()
