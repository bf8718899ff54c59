"""Measuring how well a tokenizer, or any other model, reconstructs videos and images.

report.py           `evaluate`: streams whole files through a tokenizer, and reports their scores.
reconstructions.py  `evaluate_reconstructions`: the same report, for the files that another model has written.
pairing.py          finds the reconstruction of each original, by name.
scoreboard.py       what both reports share: scoring file by file, skipping bad files, and the totals.
metrics.py          PSNR, SSIM, flicker and the statistics of tokens, which validation in training uses too.
lpips.py            LPIPS, and finding its weights.
embedders.py        turns frames or clips into embeddings, with a `transformers` model.
frechet.py          the Fréchet distance between two sets of embeddings, in flat memory.
tables.py           a report as the rows of a table, or as a CSV file.
"""
