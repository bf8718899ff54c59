"""Fine-tunes the last block of DistilGPT2 on a text file. It needs `pip install transformers`.

python examples/finetune_gpt2.py TEXT_FILE [RUN_FOLDER] [STEPS]
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from treadle.callbacks import GradClip, Progress
from treadle.checkpointing import Checkpointer
from treadle.trainloop import Loader, StepResult, Trainer, freeze, parameter_groups, schedule

NAME, PADDING = "distilbert/distilgpt2", -100


def collate(passages):
    return pad_sequence(passages, batch_first=True, padding_value=PADDING)


def step(model, tokens):
    logits, targets = model(tokens[:, :-1].clamp(min=0)).logits, tokens[:, 1:]
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PADDING)
    # Weighting by tokens makes accumulation, ranks and the validation mean all count each token once.
    return StepResult(loss, weight=(targets != PADDING).sum())


def main(text_file, folder="runs/gpt2", steps=100):
    tokens = AutoTokenizer.from_pretrained(NAME)(Path(text_file).read_text("utf-8-sig"), verbose=False).input_ids
    passages = [passage for passage in torch.tensor(tokens).split(32) if len(passage) > 1]
    validation = Loader(passages[::20], batch_size=4, collate_fn=collate)
    training = [passage for index, passage in enumerate(passages) if index % 20]

    model = AutoModelForCausalLM.from_pretrained(NAME)
    freeze(model, ["transformer.wte", "transformer.wpe", "transformer.h.[0-4]"])
    optimizer = torch.optim.AdamW(parameter_groups(model, weight_decay=0.01), lr=3e-4)
    trainer = Trainer(
        model,
        optimizer,
        step,
        scheduler=schedule(optimizer, "polynomial", warmup=int(steps) // 10, steps=int(steps)),
        callbacks=[GradClip(1.0), Progress()],
        checkpointer=Checkpointer(f"{folder}/checkpoints", keep_last=1),
        accumulate=2,
    )
    before = trainer.validate(validation)["val/loss"]
    run = trainer.fit(Loader(training, batch_size=2, shuffle=True, collate_fn=collate), steps=int(steps))
    after = trainer.validate(validation)["val/loss"]
    if run.is_main:
        print(f"held-out loss per token: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main(*sys.argv[1:])
