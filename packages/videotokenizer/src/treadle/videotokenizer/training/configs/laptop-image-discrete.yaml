# A discrete 8x8 image model with FSQ's 64,000 codes. Videos are taken frame by frame.
global_batch: 8
model: {media: image, bottleneck: fsq, latent_channels: 6}
