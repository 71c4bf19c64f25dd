"""Sends a verifiers environment through the bridge, and converts the settings for sampling and for reaching a model."""

import os
import re
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle.integrations.prime_rl.settings import OFF, Settings, nested
from treadle.integrations.verifiers.ids import canonical_name
from treadle.system.config import Table

_AGENT_KEYS = frozenset(
    ("harness", "runtime", "model", "client", "sampling", "timeout", "retries", "max_turns")
) | frozenset(("max_input_tokens", "max_output_tokens", "max_total_tokens"))
_TASKSETS_OF_VERIFIERS = ("harbor", "nemo-gym", "openenv", "textarena")
_TYPED_SAMPLING = ("temperature", "top_p", "top_k", "max_completion_tokens")
_NEUTRAL_SAMPLING = {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "min_tokens": 0, "return_token_ids": True}
_DEEPEST_PACKAGE = 5


@dataclass(frozen=True)
class Packages:
    """Where the user keeps the environments that a config names."""

    folders: Sequence[Path] = ()
    python: str | None = None

    def locate(self, env_id: str, settings: Settings) -> tuple[str, str | None]:
        """Returns the name to give the bridge, and the interpreter if the package is not to be installed."""
        name = canonical_name(env_id.rpartition("/")[2].partition("@")[0])
        if len(found := self._by_name.get(name, [])) > 1:
            settings.refuse("", f"{env_id} is in both {found[0]} and {found[1]}; give --environments only one of them")
        if found:
            return str(found[0]), None
        if self.python is None and "/" not in env_id:
            needs = "verifiers 0.4" if name in _TASKSETS_OF_VERIFIERS else "its package"
            missed = ""
            if self.folders and name not in _TASKSETS_OF_VERIFIERS:
                missed = f"No pyproject.toml under {' or '.join(map(str, self.folders))} has that name. "
            settings.note(
                f"{env_id} is a verifiers environment, and a real run needs {needs}. {missed}"
                "Convert with --environments DIR or --python PATH, or write its path or hub id in place of the name."
            )
        return env_id, self.python

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for folder in sorted({package for root in self.folders for package in _packages_in(root.resolve())}):
            with suppress(OSError, ValueError, KeyError, TypeError):  # Not a package that could be meant.
                name = tomllib.loads((folder / "pyproject.toml").read_text("utf-8-sig"))["project"]["name"]
                found.setdefault(canonical_name(name), []).append(folder)
        return found


def _packages_in(root: Path) -> list[Path]:
    packages = []
    for folder, inner, files in os.walk(root):
        is_deepest = len(Path(folder).relative_to(root).parts) >= _DEEPEST_PACKAGE or "pyvenv.cfg" in files
        inner[:] = [name for name in inner if not is_deepest and not name.startswith(".")]
        if "pyproject.toml" in files:
            packages.append(Path(folder))
    return packages


def name_of(source: Settings) -> str:
    """Returns what prime-rl calls a source in its metrics."""
    ids = [source.peek(key) for key in ("env.id", "env.taskset.id")]
    classic = re.sub(r"@.*", "", str(source.peek("legacy.id") or ""))
    return str(source.peek("name") or "+".join(str(each) for each in ids if each) or classic)


def convert_environment(source: Settings, packages: Packages, run_client: Table | None = None) -> Table:
    """Returns the `env` or `legacy` block and the `serve` block, as dotted keys.

    `run_client` is the endpoint of an agent that names a model and none of its own.
    """
    env, serve = source.child("env"), source.child("serve")
    flat = {
        "env.timeout.episode": env.take("timeout.episode") or OFF,  # Theirs has no limit, and ours an hour.
        "serve.pool": serve.take("pool"),
        "serve.max_concurrent": serve.take("max_concurrent"),
    }
    if not env.has("retries.rules"):
        flat |= {
            f"env.retries.{key}": env.take(f"retries.{key}") or None for key in ("max_retries", "include", "exclude")
        }
    serve.drop("verifiers' env server speaks another protocol, so Treadle starts its own", "address")
    if source.has("legacy.id"):
        return _classic(source, packages) | flat
    return _v1(env, packages, run_client) | flat


def _classic(source: Settings, packages: Packages) -> Table:
    legacy = source.child("legacy")
    name, python = packages.locate(legacy.take_as(str, "id"), legacy)
    source.refuse_if_set("max_total_completion_tokens", "set env.agent.max_output_tokens in the result instead", -1)
    source.drop("traces hold the messages, rewards and metrics, and no columns of the state", "state_columns")
    source.note("A classic rollout that ends in an error is failed, where verifiers scored it.")
    kept = {f"legacy.{key}": legacy.take(key) for key in ("args", "extra_env_kwargs")}
    return {"legacy.id": name, "legacy.python": python, **kept, "legacy.on_reward_error": "zero"}


def _v1(env: Settings, packages: Packages, run_client: Table | None) -> Table:
    taskset = env.child("taskset")
    if not (taskset_id := taskset.take_as(str, "id")):
        taskset.refuse("id", "is missing, and the bridge to verifiers needs a taskset")
        taskset_id = ""
    name, python = packages.locate(taskset_id, taskset) if taskset_id else ("", None)
    config = taskset.take_rest()
    env.table.pop("taskset", None)
    roles = [key for key, value in env.table.items() if _is_agent(key, value)]
    if not roles and not env.has("id"):
        roles = ["agent"]
        env.note(f"If {taskset_id} has its own names for its agents, write those in place of env.taskset.env.agent.")
    own_sampling = convert_sampling(env.child("agent.sampling"), for_chat=run_client is not None)
    env.take("agent.sampling")
    for role in roles:
        env.table.setdefault(role, {})
        _place_agent(Settings(env.table[role], env.report, (*env.at, role)), run_client)
    theirs = {key: value for key, value in env.take_rest().items() if value != {}}
    block = {"id": "verifiers", "name": name, "python": python, "config": config, "env": theirs}
    return {"env.taskset": nested(block), "env.agent.sampling": own_sampling}


def count_agents(source: Settings) -> int:
    """Returns how many agents of a source are known to use the run's model."""
    return sum(_is_agent(key, value) and "model" not in value for key, value in source.child("env").table.items())


def _is_agent(key: str, value: Any) -> bool:
    is_table = isinstance(value, dict) and key not in ("taskset", "timeout", "retries", "interception")
    return is_table and (key == "agent" or bool(value.keys() & _AGENT_KEYS))


def _place_agent(agent: Settings, run_client: Table | None) -> None:
    """Writes out the defaults of verifiers that the bridge would not assume."""
    runtime = agent.table.setdefault("runtime", {})
    if isinstance(runtime, dict) and "type" not in runtime:
        runtime["type"] = "prime"
        agent.note(
            "An agent that named no runtime has type = \"prime\", which is verifiers' default: Prime Intellect's "
            'hosted sandboxes, which receive your tasks and need PRIME_API_KEY. "docker" keeps them on your machine.'
        )
    if agent.has("model") and not agent.has("client") and run_client:
        endpoint = {key: run_client[key] for key in ("base_url", "api_key_var", "headers") if key in run_client}
        agent.table["client"] = {"type": "eval", **endpoint}
    if agent.has("sampling") and not agent.has("client"):
        agent.refuse("sampling", "the bridge samples every agent that uses the run's model with the same settings")


def convert_sampling(sampling: Settings, *, for_chat: bool) -> Table:
    """Returns a `sampling` block. Unless it is `for_chat`, what only a chat API takes stays in `sampling`."""
    body = sampling.child("extra_body")
    limit = sampling.take("max_tokens")
    block = {key: sampling.take_agreed(key, f"extra_body.{key}") for key in _TYPED_SAMPLING}
    block["max_completion_tokens"] = limit or block["max_completion_tokens"]
    if block["top_k"] in (-1, 0):
        block["top_k"] = None
    if for_chat:
        extra = body.take_rest()
        sampling.take("extra_body")
        block["extra_body"] = extra | sampling.take_rest()
    for place in (sampling, body):
        for key in [key for key, neutral in _NEUTRAL_SAMPLING.items() if place.peek(key) == neutral]:
            place.take(key)
    return nested(block)


def convert_client(client: Settings, default_url: str | None = None, default_key: str | None = None) -> Table:
    """Returns a `client` block."""
    url = client.take("base_url", default_url)
    if isinstance(url, list):
        if len(url) > 1:
            client.mention("base_url", "only the first address is used, so put a router before several")
        url = url[0] if url else None
    client.drop(
        "Treadle has its own way to find a server ready and to keep an episode on one replica",
        *("wait_for_ready_timeout", "skip_model_check", "admin_base_url", "extra_headers_from_state", "elastic"),
    )
    block = {"base_url": url, "api_key_var": client.take("api_key_var", default_key)}
    block |= {key: client.take(key) for key in ("headers", "headers_from_env")}
    return nested(block | {"request_timeout": client.take("timeout")})
