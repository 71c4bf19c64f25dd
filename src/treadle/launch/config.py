"""The run config: one file for a whole training run, with each setting stated once."""

from typing import Literal

from pydantic import Field

from treadle.core.config import Config
from treadle.inference.config import InferenceConfig
from treadle.models.config import ModelConfig
from treadle.monitor.plugins.config import MonitorTables
from treadle.orchestrator.config import CheckpointConfig, OrchestratorConfig
from treadle.trainer.config import TrainerConfig


class DeploymentConfig(Config):
    type: Literal["local"] = "local"
    """Where the run's processes go."""
    stop_timeout: float = Field(3, gt=0)
    """Seconds that a process gets to end by itself when the run stops, before it is killed."""


class RunConfig(Config):
    max_steps: int = Field(100, ge=1)
    """Training steps."""
    seq_len: int = Field(2048, ge=2)
    """The most tokens in one branch of an episode. An episode that reaches it is truncated and scored."""
    seed: int = Field(0, ge=0)
    """Decides the order of tasks and all sampling."""
    verbose: bool = False
    """Write debug logs."""

    model: ModelConfig
    orchestrator: OrchestratorConfig = Field(default_factory=OrchestratorConfig)
    trainer: TrainerConfig = Field(default_factory=TrainerConfig)
    inference: InferenceConfig = Field(default_factory=InferenceConfig)
    ckpt: CheckpointConfig = Field(default_factory=CheckpointConfig)
    monitors: MonitorTables = Field(default_factory=dict)
    """Where else the metrics go, by name: --monitors.wandb, --monitors.tensorboard, or your own."""
    deployment: DeploymentConfig = Field(default_factory=DeploymentConfig)
