"""What a seed means: who suffers which fault, when, and in what kind of run."""

import random
from dataclasses import dataclass
from itertools import product

from tests.support.training import run_file, source

STEPS, TASKS, GROUP_SIZE, EVAL_TASKS = 12, 10, 4, 4
PATIENCE = 600
"""Seconds after which a wait counts as endless."""
VICTIMS = ("worker", "env server", "engine", "replica", "trainer", "orchestrator", "launcher")
FAULTS = ("kill", "terminate", "freeze", "pause")
MOMENTS = ("start-up", "step", "checkpoint", "export", "eval", "weight sync")
DECK = [*product(VICTIMS, FAULTS, [None]), *product(["disk"], ["fill"], MOMENTS)]
"""Seeds go round it, so that this many in a row cover it. Where it names no moment, the seed draws one."""


@dataclass(frozen=True)
class Scenario:
    seed: int
    victim: str
    fault: str
    moment: str
    after_step: int
    share: float
    """From 0 to 1: how far into the moment, how long a pause, how much room on the disk."""
    is_on_policy: bool
    is_hasty: bool
    """The user resumes at once: while a killed launcher's processes still live, or the disk is still full."""

    @classmethod
    def of(cls, seed):
        victim, fault, moment = DECK[seed % len(DECK)]
        draw = random.Random(seed)
        moments = [*MOMENTS, "checkpoint"] if victim in ("engine", "replica") else [*MOMENTS[:-1], "checkpoint"]
        moment = moment or draw.choice(moments)
        is_hasty = seed // len(DECK) % 2 == 1
        return cls(seed, victim, fault, moment, draw.randint(1, 5), draw.random(), draw.random() < 0.5, is_hasty)

    def __str__(self):
        return f"seed {self.seed}: {self.fault} {self.victim} in {self.moment}"

    @property
    def must_recover(self):
        if (self.victim, self.fault, self.moment) == ("worker", "freeze", "start-up"):
            return False  # A worker that never loads would not load the next time either.
        is_thawed = self.fault == "pause" or (self.victim, self.fault) == ("launcher", "freeze")
        return is_thawed or self.victim in ("worker", "replica")

    @property
    def named_cause(self):
        """A pattern for the message of a run that stops."""
        names = {"disk": "No space left on device", "trainer": "the trainer|the engine", "launcher": "--resume"}
        return names.get(self.victim, self.victim)

    def write_config(self, folder, model, deadline):
        """The deadlines that its fault runs into are about `deadline`. The rest are long, for slow machines."""

        def seconds(*victims, times=1):
            return times * deadline if self.fault == "freeze" and self.victim in victims else PATIENCE

        serve = {"silence_timeout": seconds("env server"), "stall_timeout": seconds("worker")}
        serve["start_timeout"] = seconds("worker", times=2) if self.moment == "start-up" else PATIENCE
        train = source("Letters", size=TASKS, slow_every=7) | {"serve": serve}
        train["env"]["timeout"] = {"hook": seconds("worker")}
        train["env"]["retries"] = {"max_retries": 1, "include": ["HookTimeout"]}
        is_shared = self.victim != "engine" and self.moment != "weight sync"
        orchestrator = {"batch_size": 8, "group_size": GROUP_SIZE, "max_tied_steps": STEPS}
        orchestrator["max_off_policy_steps"] = 0 if self.is_on_policy else 2
        if self.moment == "eval":
            orchestrator["eval"] = {"interval": 2, "num_examples": EVAL_TASKS, "source": [train]}
        replicas = {"num_infer_gpus": 2} if self.victim == "replica" else {}
        return run_file(
            folder,
            model,
            [train],
            max_steps=STEPS,
            seed=self.seed,
            orchestrator=orchestrator,
            trainer={"enable_token_export": True},
            ckpt={"interval": 2, "keep_last": 2, "export_interval": 2 if self.moment == "export" else STEPS},
            inference={"shared": is_shared, "health_timeout": seconds("engine", "replica")},
            deployment={"stall_timeout": seconds(*VICTIMS[1:], times=1.5), **replicas},
        )
