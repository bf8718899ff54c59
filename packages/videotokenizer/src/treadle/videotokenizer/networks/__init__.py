"""The causal autoencoders that a tokenizer can hold: plain modules that know nothing of files or training.

interface.py     `Network`: all that the rest of the package may ask of one; and `StreamState`, its memory of a clip.
                 Both are public. The members with an underscore are for this package alone.
config.py        `NetworkConfig`: a network's compression and bottleneck.
latent_stats.py  `LatentStats`: normalises latents.
posterior.py     `Posterior`: a VAE's distribution over latents.
quantizers.py    the discrete bottlenecks: FSQ, residual FSQ, LFQ and VQ.
cosmos/          NVIDIA's Cosmos networks.
wan/             Wan's VAEs.
"""
