from .callbacks import ExpandLossMask as ExpandLossMask
from .config import TrainConfig as TrainConfig
from .recipe import train as train
