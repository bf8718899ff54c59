"""A frozen video tokenizer's latents as flowaudio's video condition.

python examples/tokenizer_condition.py TOKENIZER [RUN_FOLDER] [key=value ...]

TOKENIZER is any continuous one, such as runs/demo/tokenizer or nvidia/Cosmos-Tokenize1-CV8x8x8-720p. The keys are
those of `flowaudio train`; without `data=`, it trains on the sample media.
"""

import sys

from treadle.flowaudio import FlowAudio, save_video
from treadle.flowaudio.training import TrainConfig, train
from treadle.videotokenizer.video import sample_clips


def main(tokenizer, folder="runs/tokenizer_condition", *settings):
    # The sync stream says when things happen, so it gets the causal latents, one token for each latent frame.
    encoder = ["model.sync.kind=tokenizer", f"model.sync.source={tokenizer}"]
    summary = train(TrainConfig.from_arguments(*encoder, f"run_dir={folder}", "steps=400", *settings))
    print(f"validation loss {summary['before']['loss']:.3f} before, {summary['after']['loss']:.3f} after")

    model = FlowAudio.from_pretrained(folder)
    model.save_pretrained(f"{folder}/with_tokenizer")  # This folder holds a copy of the tokenizer too.
    clip = sample_clips() / "rabbit.mp4"
    save_video(clip, model.generate(clip, "a rabbit stretches", duration_s=2), f"{folder}/rabbit.mp4")


if __name__ == "__main__":
    main(*sys.argv[1:])
