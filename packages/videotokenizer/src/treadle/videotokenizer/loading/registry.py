"""The networks that a tokenizer can hold."""

from treadle.videotokenizer.networks.cosmos.architecture import Architecture
from treadle.videotokenizer.networks.cosmos.network import CosmosNetwork
from treadle.videotokenizer.networks.interface import Network

NETWORKS: dict[type, type[Network]] = {Architecture: CosmosNetwork}


def network_class(config: object) -> type[Network]:
    """Return the kind of network that `config` describes."""
    for config_class, network in NETWORKS.items():
        if isinstance(config, config_class):
            return network
    raise TypeError(f"{config!r} is not an Architecture. Pass one, such as PRESETS['tiny-CV'].")
