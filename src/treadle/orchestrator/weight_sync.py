"""Brings the engine to the trainer's weights, and checks that it really has them."""

import asyncio
import random
import shutil
from pathlib import Path

import numpy as np

from treadle.core.codec import Ints
from treadle.core.errors import RunError
from treadle.core.seeds import derive_seed
from treadle.monitor.records import Row
from treadle.orchestrator.config import LogprobCheckConfig
from treadle.orchestrator.setup import Setup

_NOISE_FACTOR = 3
_CONFIRMATION_FACTOR = 4
_PROBE_VOCABULARY = 100
"""Every tokenizer has these ids, and none keeps its image placeholders among them."""


class WeightSync:
    def __init__(self, setup: Setup, folder: Path) -> None:
        self._setup = setup
        self._folder = folder
        self._startup_gap = 0.0

    async def start(self, version: int) -> None:
        if version or (await self._setup.engine.info()).version:  # An engine can outlive an earlier attempt.
            await self._send(version)
        await self._require_version(version)
        if check := self._setup.config.logprob_check:
            self._startup_gap = await self._checked_gap(check, version, check.startup_tolerance, "startup_tolerance")

    async def update(self, version: int) -> Row:
        await self._send(version)
        await self._require_version(version)
        check = self._setup.config.logprob_check
        if check is None or (version != 1 and version % check.interval):
            return {}
        limit = _NOISE_FACTOR * self._startup_gap + check.tolerance
        return {"check/logprob_gap": await self._checked_gap(check, version, limit, "tolerance")}

    async def _send(self, version: int) -> None:
        if self._setup.shares_weights:
            return
        weights = self._folder.resolve() / f"step_{version}"
        shutil.rmtree(self._folder, ignore_errors=True)  # A killed run may have left some.
        self._folder.mkdir(exist_ok=True)
        await self._setup.trainer.publish(weights)
        await self._setup.engine.update_weights(weights, version)
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)

    async def _require_version(self, version: int) -> None:
        engine = self._setup.engine
        if (served := (await engine.info()).version) != version:
            raise RunError(f"the engine at {engine.url} serves the weights of step {served}, not of step {version}")

    async def _checked_gap(self, check: LogprobCheckConfig, version: int, limit: float, setting: str) -> float:
        # A short probe is cheap but noisy, so only a longer one can stop the run.
        for length in (check.num_tokens, _CONFIRMATION_FACTOR * check.num_tokens):
            gap = await self._gap(_probe(min(length, self._setup.seq_len - 1), version), version)
            if gap <= limit:
                return gap
        raise RunError(
            f"the engine at {self._setup.engine.url} does not serve the trainer's weights of step {version}: their "
            f"logprobs for the same tokens differ by {gap:.3g} on average, and the limit is {limit:.3g}. "
            f"If that is only numerical noise, raise orchestrator.logprob_check.{setting}"
        )

    async def _gap(self, probe: Ints, version: int) -> float:
        setup = self._setup
        temperature = setup.config.train.sampling.temperature or 1.0
        engine, trainer = await asyncio.gather(
            setup.engine.score(probe, temperature), setup.trainer.score(probe, temperature)
        )
        if not engine.version == trainer.version == version:
            raise RunError(
                f"after step {version}, the engine scores with the weights of step {engine.version} "
                f"and the trainer with those of step {trainer.version}"
            )
        return float(np.abs(engine.logprobs - trainer.logprobs)[1:].mean())


def _probe(length: int, version: int) -> Ints:
    """The first half is the same every time, so a prefix cache that outlives its weights shows. The rest is fresh."""
    length = max(length, 2)
    fixed = random.Random(0).choices(range(_PROBE_VOCABULARY), k=length // 2)
    fresh = random.Random(derive_seed(version, length)).choices(range(_PROBE_VOCABULARY), k=length - length // 2)
    return np.array(fixed + fresh, np.int32)
