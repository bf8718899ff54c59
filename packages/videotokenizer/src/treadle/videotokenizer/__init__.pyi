from .networks.bottleneck import Reconstruction as Reconstruction
from .networks.cosmos.architecture import Architecture as Architecture
from .presets import PRESETS as PRESETS
from .tokenizer import Tokenizer as Tokenizer
from .tokens.latent_stats import LatentStats as LatentStats
from .tokens.token_file import TokenFile as TokenFile
