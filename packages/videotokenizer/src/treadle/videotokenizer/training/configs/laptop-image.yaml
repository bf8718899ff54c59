# A continuous 8x8 image model. Videos are taken frame by frame.
global_batch: 8
model: {media: image}
