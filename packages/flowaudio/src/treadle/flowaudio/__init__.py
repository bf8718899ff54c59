"""Flow-matching audio from video and text that loads MMAudio checkpoints."""
