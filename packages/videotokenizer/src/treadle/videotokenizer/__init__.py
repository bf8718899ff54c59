"""Causal video and image tokenizers that load Cosmos and Wan checkpoints and stream clips of any length.

tokenizer.py      `Tokenizer`, which holds a network and checks what goes into it.
presets.py        the architectures that have names.
diffusers_vae.py  lets a tokenizer stand in for the VAE of a diffusers pipeline.
heap.py           keeps the memory of a long job from growing.
input_files.py    recognises an input file from one run to the next, and prints its name.
media_index.py    keeps what probing found in many input files.
networks/         the interface of a causal autoencoder, and the networks behind it.
kernels/          their convolutions, tuned for a CPU.
tokens/           streams, windows, tiles and token files.
sets/             training sets of tokens: making them, and reading them.
loading/          from a name, a folder or a file to weights.
losses/           the terms of the training loss; evaluation reports the perceptual one too.
evaluation/       scores of reconstructions.
training/         training and fine-tuning.
export/           folders for diffusers, and programs that run with torch alone.
video/            reading and writing video.
cli.py            the `videotokenizer` command, whose subcommands are in commands/.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # The names are in __init__.pyi.
