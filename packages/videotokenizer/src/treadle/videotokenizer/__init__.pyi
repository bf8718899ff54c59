from .networks.config import LatentStats as LatentStats
from .networks.cosmos.architecture import Architecture as Architecture
from .networks.interface import Reconstruction as Reconstruction
from .presets import PRESETS as PRESETS
from .tokenizer import Tokenizer as Tokenizer
from .tokens.token_file import TokenFile as TokenFile
