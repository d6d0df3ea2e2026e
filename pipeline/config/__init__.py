"""The validated config. Nothing here imports TensorFlow."""

from pipeline.config.data import DataConfig
from pipeline.config.loading import load_config
from pipeline.config.root import Config
from pipeline.config.training import ModelConfig, TrainConfig

__all__ = ["Config", "DataConfig", "ModelConfig", "TrainConfig", "load_config"]
