from .architecture import Architecture as Architecture
from .architecture import LatentStats as LatentStats
from .networks.autoencoder import Reconstruction as Reconstruction
from .presets import PRESETS as PRESETS
from .token_file import TokenFile as TokenFile
from .tokenizer import Tokenizer as Tokenizer
