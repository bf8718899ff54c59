"""Generate sound for a set of clips, and score it against their own."""
