"""Making sound of any length for a video and prompts.

request.py   `GenerationRequest`: the caller's arguments, checked.
generate.py  `Generation`: encodes the conditions, samples each window, and decodes the latents.
windows.py   lays overlapping windows over a long sound.
sampler.py   `Sampler`: turns noise into the latents of one window.
"""
