"""Measuring how well a tokenizer reconstructs videos and images.

report.py   `evaluate`: streams whole files through a tokenizer, and reports their scores.
metrics.py  PSNR, SSIM, flicker and the statistics of tokens, which validation in training uses too.
"""
