"""What users' own subclasses and objects may rely on."""

import copy
import dataclasses

import pytest
import torch
from torch.utils.data import IterableDataset
from trainloop_parts import assert_same_bits, network, pairs, regress, sgd, weights

from treadle.trainloop import Callback, Loader, Mix, Run, StepResult, Trainer


def test_a_callback_may_have_an_attribute_called_overrides():
    class Configured(Callback):
        def __init__(self):
            self._overrides, self.steps = {"lr": 0.1}, []

        def on_step_end(self, run, batch, result):
            self.steps.append(run.step)

    model, callback = network(), Configured()
    Trainer(model, sgd(model), regress, callbacks=[callback], device="cpu").fit(Loader(pairs(4), 2), steps=2)
    assert callback.steps == [1, 2]


def test_a_loader_may_wrap_a_collate_fn_that_it_keeps():
    class Tagged(Loader):
        def __init__(self, dataset, collate_fn):
            super().__init__(dataset, 2, collate_fn=lambda samples: ("tag", self.collate_fn(samples)))
            self.collate_fn = collate_fn

    assert list(Tagged(range(4), sum)) == [("tag", 1), ("tag", 5)]


def test_a_loader_refuses_another_loaders_state_and_takes_part_of_its_own():
    loader = Loader(range(4), 2, collate_fn=list)
    with pytest.raises(TypeError, match="_num_yielded"):
        loader.load_state_dict({"_num_yielded": 1})
    loader.load_state_dict({"offset": 2})
    assert list(loader) == [[2, 3]]


def test_a_mix_reads_the_sets_that_it_holds_now():
    mix = Mix(["ab", "cd"], [1, 1])
    mix.datasets[1] = "CD"
    assert list(Loader(mix, 4, collate_fn="".join)) == ["abCD"]


def test_a_mix_takes_an_iterable_dataset_that_can_be_indexed():
    class Both(list, IterableDataset):
        pass

    assert list(Loader(Mix([Both("ab"), "cd"], [1, 1]), 4, collate_fn="".join)) == ["abcd"]


def test_a_lone_batch_of_no_weight_has_its_backward_pass():
    """The loss scale of later steps depends on it."""

    def step(model, batch):
        return StepResult(regress(model, batch) * torch.nan, weight=0)

    model, scaler = network(), torch.amp.GradScaler("cpu", 8.0)
    Trainer(model, sgd(model), step, precision="fp16", scaler=scaler, device="cpu").fit(Loader(pairs(2), 2), steps=1)
    assert scaler.get_scale() == 4.0


def test_a_copy_of_a_trainer_goes_on_as_the_original_does():
    model = network()
    trainer = Trainer(model, sgd(model), regress, device="cpu")
    trainer.fit(Loader(pairs(8), 2), steps=1)
    runs = [each.fit(Loader(pairs(8), 2), steps=3) for each in (copy.deepcopy(trainer), trainer)]
    assert runs[0].model is not model
    assert_same_bits(weights(runs[0].model), weights(model))


def test_a_dataclass_with_slots_keeps_its_entry_name():
    @dataclasses.dataclass(slots=True)
    class Renamed(Callback, stored_as="first_name"):
        count: int = 0

    assert list(Run(network(), callbacks=[Renamed()]).callbacks) == ["first_name"]
