"""The rows of docs/coming-from/hugging-face.md, and that trainer's cells in comparison.md, by running both trainers."""

import signal
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

from treadle.callbacks import EarlyStopping, GradClip
from treadle.checkpointing import Checkpointer, list_steps
from treadle.trainloop import Callback, Loader, StepResult, Trainer, parameter_groups, schedule

TOKENS = torch.randint(16, (16, 6), generator=torch.Generator().manual_seed(0))
# Eight batches of two. The samples have different numbers of labelled tokens.
SAMPLES = [
    {"input_ids": row, "labels": row.masked_fill(torch.arange(6) > 1 + index % 5, -100)}
    for index, row in enumerate(TOKENS)
]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def network(dropout=0.0):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, attention_dropout=dropout, **sizes))


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def step(model, batch):
    return StepResult(model(**batch).loss, weight=(batch["labels"][:, 1:] != -100).sum())


def their_trainer(model=None, callbacks=None, compute_metrics=None, samples=SAMPLES, **options):
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    order = {"per_device_train_batch_size": 2, "train_sampling_strategy": "sequential", "learning_rate": 0.01}
    arguments = transformers.TrainingArguments("theirs", **quiet | order | options)
    data = {"train_dataset": samples, "eval_dataset": samples}
    return transformers.Trainer(
        model or network(), arguments, callbacks=callbacks, compute_metrics=compute_metrics, **data
    )


def our_trainer(steps, *, step=step, weight_decay=0.0, decay="polynomial", warmup=0, callbacks=(), **options):
    """The Hugging Face trainer's defaults, spelt out."""
    model = network()
    optimizer = torch.optim.AdamW(parameter_groups(model, weight_decay=weight_decay), lr=0.01)
    scheduler = schedule(optimizer, decay, warmup=warmup, steps=steps)
    callbacks = [GradClip(1.0), *callbacks]
    return Trainer(model, optimizer, step, scheduler=scheduler, callbacks=callbacks, device="cpu", **options)


def their_steps():
    return sorted(int(path.name.partition("-")[2]) for path in Path("theirs").glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("their_options", "our_options"),
    [
        ({}, {}),
        ({"weight_decay": 0.1}, {"weight_decay": 0.1}),
        ({"lr_scheduler_type": "cosine"}, {"decay": "cosine"}),
        ({"gradient_accumulation_steps": 3}, {"accumulate": 3}),
        ({"bf16": True}, {"precision": "bf16"}),
    ],
    ids=["defaults", "weight decay", "cosine", "accumulation", "bf16"],
)
def test_these_settings_give_the_same_weights(their_options, our_options):
    other = their_trainer(max_steps=5, **their_options)
    other.train()
    run = our_trainer(5, **our_options).fit(Loader(SAMPLES, 2), steps=5)
    assert_close(weights(run.model), weights(other.model))


def test_without_a_weight_accumulation_is_not_by_tokens():
    other = their_trainer(max_steps=2, gradient_accumulation_steps=3)
    other.train()
    trainer = our_trainer(2, step=lambda model, batch: model(**batch).loss, accumulate=3)
    assert not torch.allclose(weights(trainer.fit(Loader(SAMPLES, 2), steps=2).model), weights(other.model), atol=1e-3)


def test_the_rates_of_a_warm_up():
    def rates(make):
        optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 1.0)
        scheduler, found = make(optimizer), []
        for _ in range(8):
            found += scheduler.get_last_lr()
            optimizer.step()
            scheduler.step()
        return found

    theirs = rates(lambda optimizer: transformers.get_scheduler("linear", optimizer, 4, 8))
    ours = rates(lambda optimizer: schedule(optimizer, "polynomial", warmup=4, steps=8))
    assert theirs == pytest.approx([0, 0.25, 0.5, 0.75, 1, 0.75, 0.5, 0.25])
    assert ours == pytest.approx([0.2, 0.4, 0.6, 0.8, 1, 0.75, 0.5, 0.25])


def test_intervals_count_optimizer_steps_in_both_and_the_logged_loss_is_a_mean():
    class Logged(Callback):
        def on_log(self, run, scalars):
            for name in logged.keys() & scalars.keys():
                logged[name][run.step] = scalars[name]

    logged = {"train/loss": {}, "val/loss": {}}
    intervals = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 2}
    samples = [{"input_ids": row, "labels": row} for row in TOKENS]  # Only our means are weighted by tokens.
    other = their_trainer(
        samples=samples,
        num_train_epochs=2,
        gradient_accumulation_steps=2,
        logging_steps=4,
        save_total_limit=2,
        eval_on_start=True,
        **intervals,
    )
    other.train()
    intervals = {"validate_every": 3, "validate_first": True, "checkpoint_every": 2, "log_every": 4}
    checkpointer = Checkpointer("ours", keep_last=2)
    trainer = our_trainer(8, accumulate=2, callbacks=[Logged()], checkpointer=checkpointer, **intervals)
    trainer.fit(Loader(samples, 2), Loader(samples, 8), epochs=2)

    assert their_steps() == list_steps("ours") == [6, 8]
    for their_name, our_name in [("loss", "train/loss"), ("eval_loss", "val/loss")]:
        theirs = {entry["step"]: entry[their_name] for entry in other.state.log_history if their_name in entry}
        assert logged[our_name] == pytest.approx(theirs)


def test_early_stopping_and_the_best_model():
    losses = [3.0, 1.0, *[2.0] * 6]
    other = their_trainer(
        callbacks=[transformers.EarlyStoppingCallback(2)],
        compute_metrics=lambda _: {"scripted_loss": losses[other.state.global_step - 1]},
        max_steps=8,
        eval_strategy="steps",
        eval_steps=1,
        save_strategy="steps",
        save_steps=1,
        metric_for_best_model="scripted_loss",
        load_best_model_at_end=True,
    )
    other.train()
    trainer = our_trainer(
        8,
        validation_step=lambda model, batch, run: torch.tensor(losses[run.step - 1]),
        validate_every=1,
        callbacks=[EarlyStopping(patience=2)],
        checkpointer=Checkpointer("ours", keep_best=1, monitor="val/loss"),
    )
    assert trainer.fit(Loader(SAMPLES, 2), Loader(SAMPLES, 8), steps=8).step == other.state.global_step == 4
    assert trainer.restore("best") == 2
    assert_close(weights(trainer.run.model), weights(other.model))


def test_they_resume_exactly_but_check_no_checkpoint():
    def trainer():
        options = {"save_strategy": "steps", "save_steps": 3, "train_sampling_strategy": "random"}
        return their_trainer(network(0.5), max_steps=6, **options)

    def resumed(source):
        other = trainer()
        other.train(resume_from_checkpoint=source)
        return weights(other.model)

    (unbroken := trainer()).train()
    assert torch.equal(resumed("theirs/checkpoint-3"), weights(unbroken.model))

    file = Path("theirs/checkpoint-3/model.safetensors")
    content = bytearray(file.read_bytes())
    content[-2] ^= 1
    file.write_bytes(content)
    assert not torch.equal(resumed("theirs/checkpoint-3"), weights(unbroken.model))

    Path("theirs/checkpoint-9").mkdir()  # As a kill leaves it, just after a save began.
    with pytest.raises(ValueError, match="valid checkpoint"):
        resumed(True)


def test_they_save_on_sigterm_if_asked():
    class Terminate(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            if state.global_step == 1:
                signal.raise_signal(signal.SIGTERM)

    other = their_trainer(callbacks=[Terminate()], max_steps=10_000, enable_jit_checkpoint=True)
    (callback,) = (each for each in other.callback_handler.callbacks if hasattr(each, "jit_manager"))
    callback.jit_manager.kill_wait = 0  # It would train on for three seconds.
    other.train()
    assert len(their_steps()) == 1 and other.state.global_step < 10_000
