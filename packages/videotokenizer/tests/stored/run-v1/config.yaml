config_version: 1
data: clip.mkv
val_data: null
run_dir: run-v1
steps: 2
global_batch: 2
accumulate: 1
init_from: null
freeze: []
new_data: false
seed: 0
device: cpu
precision: fp32
strategy: ddp
deterministic: false
compile: null
workers: 0
log_every: 2
validate_every: 500
checkpoint_every: 100
keep_last: 1
debug: false
preset: null
model:
  media: video
  bottleneck: ae
  spatial_compression: 2
  temporal_compression: 2
  patch_size: 2
  channels: 2
  channels_mult:
  - 1
  decoder_channels_mult: null
  num_res_blocks: 1
  num_groups: 1
  z_channels: 2
  latent_channels: 2
  levels:
  - 8
  - 8
  - 8
  - 5
  - 5
  - 5
  num_quantizers: 4
  codebook_size: 8192
  legacy_mode: false
init: random
clips:
  frames: 5
  crop: 16
  short_side: 256
  resize_chance: 0.9
  max_shrink: 2.5
  flip: true
  reverse: true
  image_share: 0.25
  held_out_frames: 5
  held_out_files: 8
  max_skipped: 0.1
  cache_mb: 1500
losses:
  colour:
    weight: 0.0
    start: 0
    later: {}
  rms:
    weight: 1.0
    start: 0
    later: {}
  kl:
    weight: 1.0e-06
    start: 0
    later: {}
  quantizer:
    weight: 1.0
    start: 0
    later: {}
  perceptual:
    weight: 0.0
    start: 0
    later: {}
  gram:
    weight: 0.0
    start: 0
    later: {}
  flow:
    weight: 0.0
    start: 0
    later: {}
  consistency:
    weight: 0.0
    start: 0
    later: {}
  adversarial:
    weight: 0.0
    start: 0
    later: {}
  backbone: timm/vgg16.tv_in1k
  window_frames: 9
  window_step: 1
  expand_mask: 51
optimizer:
  lr: 0.0006
  betas:
  - 0.9
  - 0.99
  eps: 1.0e-08
  weight_decay: 0.0
  clip_norm: 1.0
  warmup: 0
  decay: constant
  power: 1.0
  milestones: []
  gamma: 0.1
  name: muon
discriminator:
  channels: 4
  layers: 2
  lr: 0.0004
ema:
  decay: 0.99
checkpoint_activations: false
compile_after: 0
export:
  formats: []
  shape: null
  precision: fp32
  device: cpu
  strict: true
