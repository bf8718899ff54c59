from .networks.cosmos.architecture import Architecture as Architecture
from .networks.interface import Reconstruction as Reconstruction
from .networks.latent_stats import LatentStats as LatentStats
from .networks.posterior import Posterior as Posterior
from .presets import PRESETS as PRESETS
from .sets.dataset import TokenDataset as TokenDataset
from .tokenizer import Tokenizer as Tokenizer
from .tokens.token_file import TokenFile as TokenFile
