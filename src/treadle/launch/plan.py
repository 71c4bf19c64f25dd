"""The plan: which processes a run needs, their commands and their addresses. Making it touches nothing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import msgspec

from treadle.core.config import Table, to_table
from treadle.core.config_files import dump_toml
from treadle.core.processes import treadle_command
from treadle.launch.config import RunConfig
from treadle.monitor.directory import RunDirectory, file_name
from treadle.monitor.records import replacing

PLAN_FORMAT = 1
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Ports:
    env_base: int
    trainer: int
    engine: int

    @classmethod
    def preferred(cls, config: RunConfig) -> Self:
        return cls(config.orchestrator.env_server_base_port or 5000, 18000, config.inference.port or 18001)


class Process(msgspec.Struct, kw_only=True):
    name: str
    role: Literal["env", "inference", "trainer", "orchestrator"]
    command: list[str]
    log: str
    """Relative to the run directory."""


class Plan(msgspec.Struct, kw_only=True):
    format: int = PLAN_FORMAT
    env_addresses: dict[str, str]
    """By `<split>/<name>`."""
    trainer_url: str
    engine_url: str
    processes: list[Process]
    files: dict[str, str]
    """The configs that the commands name, by their path under `launch/`."""


def make_plan(config: RunConfig, run: RunDirectory, ports: Ports, checkpoint: Path | None = None) -> Plan:
    engine_host = LOOPBACK if config.inference.host in ("0.0.0.0", "::") else config.inference.host
    plan = Plan(
        env_addresses={},
        trainer_url=f"http://{LOOPBACK}:{ports.trainer}",
        engine_url=f"http://{engine_host}:{ports.engine}",
        processes=[],
        files={},
    )
    _add_env_servers(plan, config, run, ports.env_base)

    resume = ["--checkpoint", str(checkpoint)] if checkpoint else []
    trainer = ["--port", str(ports.trainer), *(["--checkpoint", str(checkpoint / "trainer")] if checkpoint else [])]
    if config.inference.shared:
        trainer += ["--engine-port", str(ports.engine)]
    else:
        settings = {"model": to_table(config.model), "inference": to_table(config.inference), "seq_len": config.seq_len}
        file = _add_file(plan, run, "inference.toml", settings)
        _add_role(plan, "inference", "@", file, "--port", str(ports.engine))
    _add_role(plan, "trainer", "@", str(run.config), *trainer)
    _add_role(plan, "orchestrator", "@", str(run.config), "--run-dir", str(run.path), *resume)
    return plan


def write_plan(plan: Plan, run: RunDirectory) -> None:
    stored = {key: value for key, value in msgspec.to_builtins(plan).items() if key != "files"}
    plan_json = msgspec.json.format(msgspec.json.encode(stored)).decode() + "\n"
    for name, text in {**plan.files, "plan.json": plan_json}.items():
        (run.launch / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(run.launch / name) as file:
            file.write(text.encode())


def local_env_offsets(config: RunConfig) -> list[int]:
    """How far above the base port each server that the launcher starts is. A source listed elsewhere leaves a gap."""
    elsewhere = config.orchestrator.env_server_addresses
    sources = enumerate(config.orchestrator.sources())
    return [offset for offset, (split, source) in sources if f"{split}/{source.resolved_name}" not in elsewhere]


def _add_env_servers(plan: Plan, config: RunConfig, run: RunDirectory, base_port: int) -> None:
    for offset, (split, source) in enumerate(config.orchestrator.sources()):
        key = f"{split}/{source.resolved_name}"
        if key in config.orchestrator.env_server_addresses:
            plan.env_addresses[key] = config.orchestrator.env_server_addresses[key]
            continue
        address = plan.env_addresses[key] = f"tcp://{LOOPBACK}:{base_port + offset}"
        stem = f"envs/{split}/{file_name(source.resolved_name)}"
        settings = {"env": source.env, "serve": {**to_table(source.serve), "address": address}}
        command = treadle_command("serve", "@", _add_file(plan, run, f"{stem}.toml", settings), *_verbosity(config))
        plan.processes.append(Process(name=key, role="env", command=command, log=f"logs/{stem}.log"))


def _verbosity(config: RunConfig) -> list[str]:
    return ["--verbose"] if config.verbose else []


def _add_file(plan: Plan, run: RunDirectory, name: str, settings: Table) -> str:
    plan.files[name] = dump_toml(settings)
    return str(run.launch / name)


def _add_role(plan: Plan, role: Literal["inference", "trainer", "orchestrator"], *arguments: str) -> None:
    command = treadle_command(role, *arguments)
    plan.processes.append(Process(name=role, role=role, command=command, log=f"logs/{role}.log"))
