"""Modules that change themselves, and modules in the wrong mode."""

import logging
import os

import pytest
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver
from trainloop_parts import assert_same_bits, hooks, network, pairs, regress, sgd, weights

from treadle.trainloop import Loader, Run, StepResult, Trainer

pytestmark = pytest.mark.filterwarnings("error:.*eval mode")


class Queue(nn.Module):
    """Remembers every input: in a buffer that grows, in one that starts as None, and in one that it adds itself."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0, 2))
        self.register_buffer("first", None)
        self.rows = 0

    def forward(self, x):
        self.seen, self.rows = torch.cat([self.seen, x.detach()]), self.rows + len(x)
        if self.first is None:
            self.first = x.detach()[0]
            self.register_buffer("also_first", x.detach()[0])
        return x + self.seen.mean(0) + self.first + self.also_first


def self_changing():
    quantize = FakeQuantize(MovingAveragePerChannelMinMaxObserver, qscheme=torch.per_channel_affine, ch_axis=1)
    return nn.Sequential(network(), Queue(), quantize, nn.BatchNorm1d(2))


def with_trainer(model, batches):
    return Trainer(model, sgd(model), regress, device="cpu").fit(batches, epochs=1)


def by_own_loop(model, batches):
    optimizer = sgd(model)
    with Run(model, optimizer) as run:
        run.start()
        for batch in batches:
            run.start_step(batch)
            loss = regress(model, batch)
            loss.backward()
            if run.approve_update(loss):
                optimizer.step()
            optimizer.zero_grad()
            run.end_step(batch, StepResult(loss))
        run.finish()
    return run


@pytest.mark.parametrize("at", [0, 1])
@pytest.mark.parametrize("train", [with_trainer, by_own_loop])
def test_a_skipped_step_leaves_no_trace_in_buffers_that_are_resized_or_replaced(train, at, caplog):
    good = list(Loader(pairs(8), 4))
    bad = (good[0][0], good[0][1] * torch.nan)
    with caplog.at_level(logging.WARNING):
        run = train(self_changing(), [*good[:at], bad, *good[at:]])
    assert_same_bits(weights(run.model), weights(train(self_changing(), good).model))
    assert (run.model[1].rows, run.logged["train/skipped"]) == (8, 1 / 3)
    assert f"Step {at + 1} is skipped: the loss is not finite" in caplog.text


def test_validation_teaches_the_buffers_nothing():
    def trained(validation, **options):
        model = self_changing()
        trainer = Trainer(model, sgd(model), regress, device="cpu", **options)
        return weights(trainer.fit(Loader(pairs(8), 4), validation, steps=3).model)

    assert_same_bits(trained(Loader(pairs(9), 3), validate_every=1, validate_first=True), trained(None))


def test_a_buffer_that_is_a_slice_of_another_still_is_after_validation():
    model = network()
    model.register_buffer("bank", torch.zeros(3, 4))
    model.register_buffer("left", model.bank[:, :2])
    model.register_buffer("expanded", torch.ones(1).expand(4))
    Trainer(model, sgd(model), regress, device="cpu").validate(Loader(pairs(8), 4))
    model.bank += 1
    assert model.left.sum() == 6


def test_evaluating_spares_observers_but_keeps_what_a_callback_writes_on_purpose():
    def trained(scale):
        def work(run, batch, result):
            with run.evaluating():
                run.model[2](batch[1] * scale)
                run.model[3].running_mean.fill_(7)

        model = self_changing()
        Trainer(model, sgd(model), regress, callbacks=[hooks(on_step_end=work)]).fit(Loader(pairs(8), 4), steps=2)
        return weights(model)

    assert_same_bits(trained(100), plain := trained(1))
    assert plain["3.running_mean"].tolist() == [7, 7]


def grow_unequally(options):
    """In the first step rank 1 has no batch, and later the ranks' batches differ in length."""
    rank, model = int(os.environ["RANK"]), nn.Sequential(network(), Queue())
    trainer = Trainer(model, sgd(model), regress, device="cpu", **options)
    trainer.fit(Loader(pairs(1), 2), steps=1)
    return trainer.fit([pairs(2 + rank)[:]], steps=3, new_data=True).full_weights()


@pytest.mark.parametrize("options", [{}, {"strategy": "fsdp"}])
def test_all_ranks_take_the_resized_buffers_of_rank_0(options, launch):
    first, second = launch(grow_unequally, options, ranks=2).results()
    assert_same_bits(first, second)
    assert first["1.seen"].shape == (5, 2)


def modes_in_a_step(model, step=regress, batch=None):
    modes = {}
    note = hooks(
        on_step_end=lambda run, *unused: modes.update({name: each.training for name, each in model.named_modules()})
    )
    Trainer(model, sgd(model), step, callbacks=[note], device="cpu").fit([batch or pairs(4)[:]], steps=1)
    return modes


def test_what_the_user_froze_on_purpose_stays_so_without_a_warning():
    teacher = nn.Sequential(nn.Linear(2, 2), nn.Dropout()).requires_grad_(False).eval()
    with_statistics_fixed = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval()
    modes = modes_in_a_step(nn.Sequential(network(), teacher, with_statistics_fixed, nn.Dropout().eval()))
    assert [modes[name] for name in ("0", "1.1", "2.1", "3")] == [True, False, False, False]


def pretrained(folder):
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, use_cache=False
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def next_token(model, batch):
    return model(input_ids=batch[0], labels=batch[0]).loss


TOKENS = (torch.arange(8).view(2, 4),)


def test_a_peft_model_trains_with_its_dropout_and_activation_checkpointing(tmp_path):
    from peft import LoraConfig, get_peft_model

    base, passes = pretrained(tmp_path), []
    base.add_module("norm", nn.BatchNorm1d(2).eval())
    model = get_peft_model(base, LoraConfig(r=2, lora_dropout=0.5, target_modules=["q_proj"]))
    base.model.layers[0].self_attn.register_forward_pre_hook(lambda *unused: passes.append(1))
    modes = modes_in_a_step(model, next_token, TOKENS)
    assert [name for name, training in modes.items() if not training] == ["base_model.model.norm"]
    assert len(passes) == 2  # The second is the recomputation.


def test_a_pretrained_model_inside_the_users_own_is_named(tmp_path):
    model = nn.ModuleDict({"backbone": pretrained(tmp_path)})
    with pytest.warns(UserWarning, match="train in eval mode, .*: backbone. "):
        modes_in_a_step(model, lambda model, batch: next_token(model.backbone, batch), TOKENS)
