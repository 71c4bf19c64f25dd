"""Validates a run config where its environments can be imported, so that the other processes need not."""

from collections.abc import Iterator
from copy import deepcopy

from treadle.bridges.config import EnvOrLegacy
from treadle.core.config import ConfigError, Location, Table, to_table, validate
from treadle.core.plugins import require_importable
from treadle.envs.config import type_env
from treadle.launch.config import RunConfig
from treadle.orchestrator.older_spellings import modernise
from treadle.orchestrator.source_config import SourceConfig


def resolve_run_config(table: Table) -> RunConfig:
    """Each source's env block comes back with its plugins' defaults filled in. All errors are raised together."""
    table = deepcopy(table)
    if isinstance(table.get("orchestrator"), dict):
        table["orchestrator"] = modernise(table["orchestrator"])
    problems: list[tuple[Location, str]] = []
    for at, source in _sources_served_here(table):
        try:
            _resolve_source(source, at)
        except ConfigError as error:
            problems += error.problems
    try:
        config = validate(RunConfig, table)
    except ConfigError as error:
        problems += error.problems
    if not _get(table, "orchestrator", "train", "source"):
        advice = 'there is nothing to train on; add [[orchestrator.train.source]] with env.taskset.id = "..."'
        problems.append((("orchestrator", "train", "source"), advice))
    if problems:
        raise ConfigError(problems)
    require_importable(to_table(config))
    return config


def _resolve_source(source: Table, at: Location) -> None:
    if isinstance(source.get("legacy"), dict):
        blocks = {key: source[key] for key in ("env", "legacy") if key in source}
        source |= to_table(validate(EnvOrLegacy, blocks, at))
    elif isinstance(source.get("env"), dict) and source["env"]:
        source["env"] = to_table(type_env(source["env"], (*at, "env")))


def _sources_served_here(table: Table) -> Iterator[tuple[Location, Table]]:
    """A source that is managed elsewhere, or has its own image, is left out: its plugin need not be installed here."""
    listed = _get(table, "orchestrator", "env_server_addresses")
    elsewhere = set(listed) if isinstance(listed, dict) else set()
    pods = _get(table, "deployment", "kubernetes", "sources")
    if isinstance(pods, dict) and _get(table, "deployment", "type") == "kubernetes":
        elsewhere |= {key for key, pod in pods.items() if _get(pod, "image") not in (None, "None")}
    for split in ("train", "eval"):
        sources = _get(table, "orchestrator", split, "source")
        for index, source in enumerate(sources if isinstance(sources, list) else []):
            if isinstance(source, dict) and f"{split}/{_name(source)}" not in elsewhere:
                yield ("orchestrator", split, "source", index), source


def _name(source: Table) -> str | None:
    try:
        return validate(
            SourceConfig, {key: source[key] for key in ("name", "env", "legacy") if key in source}
        ).resolved_name
    except ConfigError:
        return None


def _get(table: object, *keys: str) -> object:
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table
