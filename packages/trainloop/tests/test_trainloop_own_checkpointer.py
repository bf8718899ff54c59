"""Checkpointers of a user's own: a subclass of the public protocol, and one that was written for release 0.1."""

import copy
from datetime import timedelta

import pytest
from trainloop_parts import assert_same_bits, hooks, network, pairs, regress, sgd, weights

from treadle.trainloop import CheckpointerProtocol, Loader, Trainer, freeze, schedule


class InMemory:
    """The four methods that every checkpointer must write itself."""

    def __init__(self):
        self.saved = {}

    def save(self, step, state, *, metrics=None):
        self.saved[step] = copy.deepcopy({name: entry.state_dict() for name, entry in state.items()})

    def load(self, state, *, optional=()):
        if not self.saved:
            return None
        saved = copy.deepcopy(self.saved[max(self.saved)])
        for name, entry in state.items():
            if name in saved or name not in optional:
                entry.load_state_dict(saved[name])
        return max(self.saved)

    def steps(self):
        return sorted(self.saved)

    def rewind(self, step):
        self.saved = {each: state for each, state in self.saved.items() if each <= step}


class Subclass(InMemory, CheckpointerProtocol):
    pass


class ForFirstRelease(InMemory):
    """Exactly the members of 0.1's protocol. That trainer had one listener, which always had `on_save_success`."""

    keep_steps, keep_last, listener = (), None, None
    claim = snapshot = poll = wait = close = lambda *_: None

    def save(self, step, state, *, metrics=None):
        super().save(step, state)
        self.listener.on_save_success(step)

    def add_listener(self, listener):
        self.listener = listener

    def remove_listener(self, listener):
        self.listener = None


def make_trainer(checkpointer, **options):
    model = network()
    freeze(model, ["0.bias"])
    optimizer = sgd(model)
    scheduler = schedule(optimizer, "cosine", steps=9)
    return Trainer(model, optimizer, regress, scheduler=scheduler, checkpointer=checkpointer, device="cpu", **options)


def train(checkpointer, steps, **options):
    return make_trainer(checkpointer, **options).fit(Loader(pairs(20), 4, shuffle=True), steps=steps)


@pytest.mark.parametrize(("kind", "save_frozen"), [(Subclass, True), (Subclass, False), (ForFirstRelease, True)])
def test_a_run_resumes_bit_for_bit(kind, save_frozen):
    checkpointer, started_at = kind(), []
    callbacks = [hooks(on_fit_start=lambda run: started_at.append(run.step))]
    train(checkpointer, 3, callbacks=callbacks, save_frozen=save_frozen)
    resumed = train(checkpointer, 9, callbacks=callbacks, save_frozen=save_frozen)
    assert started_at == [0, 3]
    assert_same_bits(weights(resumed.model), weights(train(None, 9).model))
    assert make_trainer(checkpointer).restore() == 9


@pytest.mark.parametrize("kind", [Subclass, ForFirstRelease])
def test_a_rollback_works(kind):
    def roll_back_once(run, batch, result):
        if run.step == 5 and not run.rollbacks:
            run.request_rollback(2)

    restored = []
    callback = hooks(on_step_end=roll_back_once, on_restore=lambda run: restored.append(run.step))
    run = train(kind(), 6, checkpoint_every=2, callbacks=[callback])
    assert (restored, run.step) == ([2], 6)


def test_callbacks_hear_of_the_saves_of_a_checkpointer_with_room_for_one_listener():
    saved = []
    callback = hooks(on_checkpoint_saved=lambda run, step: saved.append(step))
    train(ForFirstRelease(), 5, checkpoint_every=2, callbacks=[callback])
    assert saved == [2, 4, 5]


def test_a_checkpointer_may_have_a_keep_every_with_another_meaning():
    checkpointer = ForFirstRelease()
    checkpointer.keep_every = timedelta(hours=1)
    train(checkpointer, 5, checkpoint_every=2)
    assert checkpointer.steps() == [2, 4, 5]


def test_a_subclass_must_write_the_four_methods():
    class Empty(CheckpointerProtocol):
        pass

    with pytest.raises(TypeError, match=r"load.*rewind.*save.*steps"):
        Empty()


def test_a_feature_that_needs_an_optional_method_names_it():
    with pytest.raises(TypeError, match="needs a checkpointer with `best_step`"):
        make_trainer(Subclass()).restore("best")
