"""Generating sound for a set of clips, and scoring it against their real sound.

evaluator.py      `Evaluator`: generates, measures and scores, on any number of ranks.
embedders.py      turn a sound into the embedding that the distances compare.
distances.py      Fréchet distance, KL, inception score and log-spectral distance.
onsets.py         finds where sounds begin, and scores their timing.
output_folder.py  writes the sounds and the scores.
"""
