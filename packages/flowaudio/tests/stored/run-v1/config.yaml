config_version: 1
data: store-v1
val_data: store-v1
run_dir: run-v1
steps: 20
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
log_every: 100
validate_every: 250
checkpoint_every: 100
keep_last: 1
debug: false
captions: null
more_data: []
video_weight: 5.0
val_fraction: 0.1
init: pass_through
frame_batch: 16
model:
  version: 1
  width: 4
  heads: 1
  joint_blocks: 1
  fused_blocks: 0
  duration_s: 0.5
  min_sigma: 0.0
  codec:
    kind: mel
    sample_rate: 16000
    channels: 40
    vae: null
    vocoder: null
  clip:
    kind: small
    source: null
  sync:
    kind: small
    source: null
  text:
    kind: small
    source: null
objective:
  t_mean: 0.0
  t_std: 1.0
  drop_video: 0.1
  drop_text: 0.1
optimizer:
  lr: 0.03
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 1.0e-06
  clip_norm: 1.0
  warmup: 0
  decay: constant
  power: 0.9
  milestones: []
  gamma: 0.1
  rates: {}
ema:
  sigma_rel: 0.05
  tracked: []
  snapshot_every: 500
  update_every: 1
lora:
  rank: null
  alpha: null
  targets:
  - '*.attn.qkv'
  - '*.linear1'
  - '*.ffn.*'
sampling:
  guidance: null
  steps: 25
  solver: euler
previews:
  every: 500
  count: 0
inference:
  every: null
  limit: 64
  videos: 4
  keep: false
  embedder: null
  media: null
