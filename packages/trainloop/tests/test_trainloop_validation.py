from contextlib import contextmanager

import pytest
import torch
from torch import nn
from trainloop_parts import hooks, network, pairs, regress, sgd

from treadle.trainloop import Loader, Trainer


@pytest.mark.parametrize("size", [1, 4, 11, 64])
def test_each_sample_counts_once(size, device):
    model = network()
    expected = regress(model, pairs(11)[:]).item()
    metrics = Trainer(model, sgd(model), regress, device=device).validate(Loader(pairs(11), size))
    assert metrics == pytest.approx({"val/loss": expected}, rel=1e-5)


def test_schedule_first_pass_and_batch_limit():
    steps, batches = [], []
    callback = hooks(
        on_validation_end=lambda run, metrics: steps.append(run.step),
        on_validation_step_end=lambda run, batch, result: batches.append(batch),
    )

    def validated_at(budget, **options):
        steps.clear(), batches.clear()
        model = network()
        trainer = Trainer(model, sgd(model), regress, callbacks=[callback], **options)
        trainer.fit(Loader(pairs(6), 2), Loader(pairs(9), 2), **budget)
        trainer.fit(Loader(pairs(6), 2), Loader(pairs(9), 2), **budget)
        return steps

    assert validated_at({"epochs": 2}) == [3, 6]
    assert validated_at({"steps": 7}) == [7]
    assert validated_at({"steps": 5}, validate_every=2, validate_first=True, validation_batches=3) == [0, 2, 4, 5]
    assert len(batches) == 12


def test_modes_come_back_per_submodule_even_after_an_error():
    model = nn.Sequential(network(), nn.BatchNorm1d(2), nn.Dropout())
    model[1].eval()

    def failing(model, batch):
        assert not any(module.training for module in model.modules())
        assert not torch.is_grad_enabled()
        raise KeyError("validation")

    with pytest.raises(KeyError, match="validation"):
        Trainer(model, sgd(model), regress, validation_step=failing).fit([pairs(4)[:]], [pairs(4)[:]], steps=1)
    assert [module.training for module in (model, *model)] == [True, True, False, True]


def test_variants_see_the_same_batch_and_noise_and_scores_repeat():
    @contextmanager
    def shifted():
        model.shift = 1.0
        yield
        model.shift = 0.0

    model, gaps = network(), []
    model.shift = 0.0
    callback = hooks(
        setup=lambda run: run.weight_variants.update(ema=shifted),
        on_validation_step_end=lambda run, batch, result: gaps.append(result.variants["ema"].loss - result.loss),
    )
    trainer = Trainer(model, sgd(model), lambda model, batch: torch.rand(()) + model.shift, callbacks=[callback])
    metrics = trainer.validate(Loader(pairs(5), 2))
    assert gaps == pytest.approx([1, 1, 1])
    assert metrics["val_ema/loss"] == pytest.approx(metrics["val/loss"] + 1)
    assert trainer.validate(Loader(pairs(5), 2)) == metrics


def test_predict_returns_outputs_in_order_on_the_cpu(device):
    model, inputs = nn.Sequential(network(), nn.Dropout()), pairs(7)[:][0]
    expected = model[0](inputs).detach()
    trainer = Trainer(model, sgd(model), regress, device=device)
    torch.testing.assert_close(torch.cat(trainer.predict(Loader(inputs, 3))), expected)
    limited = trainer.predict(Loader(pairs(7), 3), lambda model, batch: {"y": model(batch[0])}, batches=1)
    torch.testing.assert_close(limited, [{"y": expected[:3]}])
    assert model.training


def test_data_that_would_give_a_wrong_score_is_named():
    model, data = network(), pairs(11)
    trainer = Trainer(model, sgd(model), regress)
    with pytest.raises(ValueError, match="gave no batches"):
        trainer.validate(iter([]))
    sampler = torch.utils.data.DistributedSampler(data, num_replicas=2, rank=0)
    with pytest.warns(UserWarning, match="repeats or drops samples"):
        trainer.validate(torch.utils.data.DataLoader(data, sampler=sampler))
