# A small model that follows its prompt, and learns that in a few minutes on a CPU. It needs no download.
model:
  predicts: data
  codec: {kind: bands, channels: 80}
text_gain: 16
# The prompt decides what the sound is near the noise end of the path, which the default times rarely visit.
objective: {t_mean: -2.0, t_std: 1.2}
augment: {gain_db: 3, tilt_db: 3, shift_bands: 0.5, drop_words: 0.25}
optimizer: {lr: 8.0e-4}
