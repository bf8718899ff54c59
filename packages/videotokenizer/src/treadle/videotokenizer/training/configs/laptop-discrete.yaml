# The laptop model with FSQ's 64,000 codes.
model: {bottleneck: fsq, latent_channels: 6}
