# A starting point for fine-tuning a published model on one GPU. Add init_from=, and lora.rank=16 for LoRA.
steps: 5000
global_batch: 16
precision: bf16
workers: 4
validate_every: 500
checkpoint_every: 500
optimizer: {lr: 5.0e-5, eps: 1.0e-6, warmup: 200}
ema: {tracked: []}
previews: {every: 1000}
