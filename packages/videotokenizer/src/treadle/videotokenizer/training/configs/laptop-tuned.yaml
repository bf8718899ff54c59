# The laptop model, with the settings that gave the best PSNR in the same time.
steps: 2200
checkpoint_every: 200
clips: {max_shrink: 3.5, turn: true}
optimizer: {name: soap, lr: 5.0e-4}
