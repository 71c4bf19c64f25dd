"""`treadle orchestrator`: the process that drives a training run. A launcher starts it."""

from contextlib import AsyncExitStack
from pathlib import Path

import msgspec

from treadle.cli.roles import load_role
from treadle.clients.engine import EngineClient
from treadle.core.errors import UsageError
from treadle.core.processes import run_async
from treadle.launch.config import RunConfig
from treadle.monitor.directory import RunDirectory
from treadle.monitor.plugins.feed import monitoring
from treadle.orchestrator.loop import orchestrate
from treadle.orchestrator.setup import Setup
from treadle.orchestrator.trainer_client import TrainerClient
from treadle.serve.client import EnvClient


class _Addresses(msgspec.Struct):
    """The part of `plan.json` that says where the other processes are."""

    env_addresses: dict[str, str]
    trainer_url: str
    engine_url: str


def main(argv: list[str]) -> None:
    config, given = load_role(argv)
    if given.run_dir is None:
        raise UsageError("--run-dir is required")
    run = RunDirectory.open(given.run_dir)
    with monitoring(config.monitors, run):
        run_async(_connect_and_run(config, run, given.checkpoint))


async def _connect_and_run(config: RunConfig, run: RunDirectory, checkpoint: Path | None) -> None:
    addresses, settings = _read_addresses(run), config.orchestrator
    async with AsyncExitStack() as clients:
        envs = {}
        for split, source in settings.sources():
            key = f"{split}/{source.resolved_name}"
            if key not in addresses.env_addresses:
                raise UsageError(f"{run.launch / 'plan.json'} has no address for {key}")
            client = EnvClient(addresses.env_addresses[key], timeout=source.serve.silence_timeout)
            envs[key] = await clients.enter_async_context(client)
        engine_config = settings.client.model_copy(update={"base_url": addresses.engine_url})
        setup = Setup(
            config=settings,
            ckpt=config.ckpt,
            model=config.model.name,
            max_steps=config.max_steps,
            seq_len=config.seq_len,
            seed=config.seed,
            shares_weights=config.inference.shared,
            export_tokens=config.trainer.enable_token_export,
            trainer=await clients.enter_async_context(TrainerClient(addresses.trainer_url, settings.timeout.trainer)),
            engine=await clients.enter_async_context(EngineClient(None, engine_config, config.model.name)),
            envs=envs,
        )
        await orchestrate(setup, run, checkpoint)


def _read_addresses(run: RunDirectory) -> _Addresses:
    path = run.launch / "plan.json"
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Addresses)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the run's addresses from {path}: {error}") from None
