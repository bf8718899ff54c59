"""Sound for a video, a prompt or both, by flow matching. Loads MMAudio's checkpoints.

model.py          `FlowAudio`, which users hold: a flow network with its frozen parts.
model_config.py   what a model is made of, and MMAudio's presets.
generation/       from a request to sound.
flow_matching.py  the path from noise to data, its loss and its solvers.
parts/            the frozen parts: a codec, and the encoders of video and text.
networks/         the arithmetic, as plain modules; kernels/ has their tuned CPU paths.
sound/            sound files, spectrograms, and sound into a video.
chunks.py         runs a function over a long sequence in bounded memory.
memory.py         says which file it was when memory runs out.
wording.py        counts things in messages.
loading/          from a name or a path to weights; lora.py merges adapters into them.
data/             from a folder of media to stored features.
evaluation/       scores generated sound against real sound.
training/         trains and fine-tunes. Generating never imports it.
app.py            a web page on which to try a model.
cli.py            the command; commands/ has its subcommands.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # The names are in __init__.pyi.
