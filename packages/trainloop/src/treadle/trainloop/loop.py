"""One call of `Trainer.fit`: resuming, reading each step's batches, and what happens between two steps."""

import logging
import math
import sys
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from treadle.trainloop.agreement import Agreement
from treadle.trainloop.data.batch import Batches, LoadedBatch, Position
from treadle.trainloop.data.feed import Feed
from treadle.trainloop.evaluation.passes import Validation
from treadle.trainloop.initializing.initializer import Initializer
from treadle.trainloop.model.modes import start_training, warn_of_training_in_eval_mode
from treadle.trainloop.model.trainable import join_names
from treadle.trainloop.optimization.optimizers import members
from treadle.trainloop.requests import NO_REQUESTS, Requests
from treadle.trainloop.resume import generators
from treadle.trainloop.resume.branch import Branch
from treadle.trainloop.resume.preemption import Preempted, Preemption
from treadle.trainloop.resume.saver import Saver
from treadle.trainloop.resume.settings import differences
from treadle.trainloop.resume.state import TrainerState
from treadle.trainloop.run import Run, report_means
from treadle.trainloop.update import Updater

log = logging.getLogger("treadle.trainloop")

_BAD_SAMPLES = "data/bad_samples"


@dataclass(frozen=True)
class LoopOptions:
    """The arguments of `Trainer` that say how many batches a step takes, and when to validate."""

    accumulate: int
    validate_every: int | str | None
    validate_first: bool
    validation_batches: int | None

    def __post_init__(self) -> None:
        also_allowed = {"accumulate": (), "validate_every": (None, "epoch"), "validation_batches": (None,)}
        for name, others in also_allowed.items():
            value = getattr(self, name)
            if value not in others and not (type(value) is int and 1 <= value <= sys.maxsize):
                raise ValueError(f"{name} is {value!r}; it must be a whole number, at least 1.")


@dataclass
class Loop:
    """Trains until the run has done `steps` or `epochs`, or is asked to stop."""

    run: Run
    state: TrainerState
    options: LoopOptions
    feed: Feed
    initializer: Initializer
    updater: Updater
    validation: Validation | None
    saver: Saver | None
    preemption: Preemption
    steps: int | None
    epochs: int | None

    def __post_init__(self) -> None:
        run, steps, epochs = self.run, self.steps, self.epochs
        self._max_steps, self._max_epochs = (math.inf if budget is None else budget for budget in (steps, epochs))
        self._validate_every = self.options.validate_every or (None if epochs is None else "epoch")
        self._batches = self._batches_from_state()
        self._has_stepped = False
        self._agreement = Agreement(run, self.preemption, self.saver)
        self._groups_of_script = {
            each: len(each.param_groups) for optimizer in run.optimizers.values() for each in members(optimizer)
        }
        self._best = None if self.saver is None else self.saver.best

        self._check_validation()
        run.steps = steps
        if epochs is not None and (batches := self.feed.batches_per_epoch()) is not None:
            run.steps = int(min(self._max_steps, epochs * math.ceil(batches / self.options.accumulate)))

    def _check_validation(self) -> None:
        """Tell the run how it will be validated, and refuse a schedule that has nothing to follow."""
        run, feeds = self.run, {} if self.validation is None else self.validation.feeds
        run.can_validate = bool(feeds) and self._validate_every is not None
        run.validation_sets = sets = tuple(name for name in feeds if name is not None)
        if (monitors := self.updater.schedulers.monitors) and not run.can_validate:
            raise ValueError("ReduceLROnPlateau follows validation, so it needs validation data and validate_every.")
        if sets and "val/loss" in monitors:
            raise ValueError(f"The validation sets have names, so the scheduler needs monitor='val/{sets[0]}/loss'.")
        if any(self.feed.shares_a_stream_with(feed) for feed in feeds.values()):
            warnings.warn(
                "Training and validation read the same stream object, so validation may move the position of "
                "training, and a resume may not be exact. Give each an object of its own.",
                stacklevel=5,
            )

    def fit(self, new_data: bool, branch: Branch | None) -> None:
        """Resume or branch, train to the budget or a stop, and wait for the last checkpoint."""
        run, state, schedule_free = self.run, self.state, self.run.weight_switch.schedule_free
        with self.preemption.catching(), run, ExitStack() as on_exit:
            on_exit.callback(lambda: self._batches.close())
            on_exit.callback(schedule_free.eval)
            if self.saver is not None:
                on_exit.enter_context(self.saver.writing())
            start_training(run.model)  # Before loading: a module may store its weights otherwise in eval mode.
            resumed = state.is_up_to_date or (self.saver is not None and self.saver.load())
            if branch is not None and resumed:
                branch.check_parent()
                branch = None
            if branch is not None:
                self._load_parent(branch)
            elif self._is_beyond_budget():
                self._drop_loaded_groups()
                return
            self._check_groups()
            run.resumed, state.is_up_to_date = resumed, False
            self._start(new_data, branch)

            must_agree = True
            while (requests := self._between_steps(must_agree)) is None:
                must_agree = self._step()

            self._end(requests)

    def _load_parent(self, branch: Branch) -> None:
        branch.load_parent(self.feed, self.options.accumulate)
        if self._is_finished():
            raise ValueError(
                f"start_from is at step {self.run.step}, in epoch {self.run.epoch}, so the budget is used up. `steps` "
                "and `epochs` count the parent's too."
            )

    def _end(self, requests: Requests) -> None:
        """Wait for the last checkpoint. Then raise `Preempted`, or tell the callbacks that the run has ended."""
        run, state = self.run, self.state
        state.generators.remember()
        if self.saver is not None:
            self.saver.checkpointer.wait()
        state.is_up_to_date = True
        if self._is_preempted(requests):
            run.log_event("preempted")
            advice = "Run it again to go on." if self.saver else "There is no checkpointer, so it is not saved."
            if run.is_main:
                log.warning("Stopped at step %d, before the end of the run. %s", run.step, advice)
            self.preemption.signalled = False
            raise Preempted(run.step)
        if self._has_stepped:
            run.log_event("end", early=not self._is_finished())
            if self._best is not None:
                self._best.check_at_end()
        run.weight_switch.schedule_free.eval()
        state.has_ended = True
        run.fire("on_fit_end")

    def _drop_loaded_groups(self) -> None:
        """Leave the optimizers as the script made them, since it may add the groups of its next stage itself."""
        for optimizer, count in self._groups_of_script.items():
            while len(optimizer.param_groups) > count:
                for parameter in optimizer.param_groups.pop()["params"]:
                    optimizer.state.pop(parameter, None)

    def _check_groups(self) -> None:
        """Refuse a load that has dropped a group of the script's. A callback would add its own again."""
        if any(len(optimizer.param_groups) < count for optimizer, count in self._groups_of_script.items()):
            raise ValueError(
                f"The checkpoint of step {self.run.step} lacks a parameter group that was added to the optimizer "
                "before this call of fit. Run the script again, and add the group after a fit to that step or later."
            )

    def _step(self) -> bool:
        """Read a global batch and train on it, unless a rollback has dropped it. End the epoch if it was the last.

        Returns, alike on all ranks, whether they must now exchange their requests.
        """
        run, state = self.run, self.state
        number = state.global_batches_read
        batches = self._read_batches()
        must_agree = True
        if number not in state.dropped_global_batches:
            must_agree = self.updater.step(batches, self._agreement.is_wanted_here)
            self._log_bad_samples(batches)
            if not self._has_stepped:
                self._has_stepped = True
                self._after_first_step()
            state.validation_due = isinstance(self._validate_every, int) and run.step % self._validate_every == 0
            if self.saver is not None:
                state.losses.add(run.step, run.loss)
                self.saver.after_step()
        if batches[-1].ends_epoch:
            run.epoch, state.epoch_start_step = run.epoch + 1, run.step
            self.updater.schedulers.advance("epoch", run.step)
            run.fire("on_epoch_end")
            if self._best is not None:
                self._best.save_if_best()  # A callback may have scored the epoch.
            state.validation_due |= self._validate_every == "epoch"
            return True
        return must_agree or state.validation_due or self._is_finished()

    def _log_bad_samples(self, batches: Sequence[LoadedBatch]) -> None:
        run, count = self.run, 0
        for batch in batches:
            for reason in batch.bad_samples:
                run.log_event("bad_sample", reason=reason)
                count += 1
        if count:
            run.log({_BAD_SAMPLES: run.logged.get(_BAD_SAMPLES, 0) + count})  # A resume brings `logged` back.

    def _after_first_step(self) -> None:
        """Check what only a step shows: the optimizer has its state now, and the callbacks have acted."""
        run, state = self.run, self.state
        run.strategy.check_ranks_agree()
        if self.saver is not None:
            self.saver.check()
        saved, state.loaded_in_eval_mode = state.loaded_in_eval_mode, None
        if run.is_main and saved is not None and saved != (now := state.in_eval_mode()):
            warnings.warn(
                f"The parts of the model in eval mode were [{join_names(saved)}] in the checkpoint, and are now "
                f"[{join_names(now)}]. Modes are not restored: a callback that sets one must do so in on_restore too.",
                stacklevel=5,
            )

    def _read_batches(self) -> list[LoadedBatch]:
        """Return this rank's batches of the next step: `accumulate` of them, or fewer at the end of an epoch."""
        began = time.perf_counter()
        batches = [next(self._batches)]
        while len(batches) < self.options.accumulate and not batches[-1].ends_epoch:
            batches.append(next(self._batches))
        self.run.data_wait_s += time.perf_counter() - began
        self.state.data.position = batches[-1].position
        self.state.global_batches_read += 1
        return batches

    def _between_steps(self, must_agree: bool) -> Requests | None:
        """Validate, roll back and save, in that order, so that a bad step is never saved. All ranks do the same.

        Returns None to go on, or else the requests that stand as the loop ends.
        """
        run = self.run
        requests = self._agreement.after_step(must_agree)
        if requests is NO_REQUESTS and not must_agree:  # After most steps, only a snapshot can be due.
            if self.saver is not None:
                self.saver.snapshot()
            return None
        if requests.validation:
            self.state.validation_due = True
        if not requests.rollback and self._must_validate():
            if not requests.unfinished:
                self._validate()
            requests = Requests._make(map(max, requests, self._agreement.exchange()))
        if requests.rollback:
            self._roll_back(requests.rollback)
            requests = requests._replace(checkpoint=True)

        stopping = requests.stop or self._is_finished()
        if stopping and self._has_stepped and run.step % run.log_every and not self._is_preempted(requests):
            report_means(run)  # The means are not cleared, in case the run is extended.
        if self.saver is not None:
            if self._has_stepped:
                self.saver.snapshot()
            if requests.checkpoint or (stopping and self.saver.saved_step != run.step):
                run.strategy.check_ranks_agree()
                self.saver.save()
        return requests if stopping else None

    def _start(self, new_data: bool, branch: Branch | None = None) -> None:
        """Check the settings against those of the checkpoint, and get ready for the first step."""
        run, state = self.run, self.state
        self.initializer.check_is_set()
        state.is_new = state.has_ended = False
        self._log_start(branch)
        if state.settings.update(run, self.feed, new_data):
            state.data.position = Position(state.data.position.epoch + 1)
        if branch is not None:
            branch.start_schedules(self.updater.schedulers)
            run.request_checkpoint()  # From here on the run does not need its parent.
        if run.is_main and run.resumed:
            log.info("Going on from step %d.", run.step)
        if run.is_main and self.saver is not None and (warning := self.feed.resume_warning()):
            warnings.warn(warning, stacklevel=4)
        self._go_on_from_state()
        run.start()
        self.updater.follow_model()
        if run.is_main:
            optimized = {parameter for phase in self.updater.phases for parameter in phase.optimized}
            warn_of_training_in_eval_mode(run.model, optimized)
        if state.loaded_in_eval_mode == state.in_eval_mode():
            state.loaded_in_eval_mode = None
        if self._best is not None:
            self._best.check_at_start(has_validation=self.validation is not None)
        if self.options.validate_first and run.step == 0:
            run.request_validation()
        if self.saver is not None:
            self.saver.flush_events()

    def _log_start(self, branch: Branch | None) -> None:
        run = self.run
        if branch is not None:
            run.log_event("branch", ranks=run.world_size, parent=self.state.parent)
        elif not self._is_finished():
            run.log_event("resume" if run.resumed else "start", ranks=run.world_size)

    def _go_on_from_state(self) -> None:
        """Bring the generators, the gradients, the learning rates and the data in line with a state just loaded."""
        run, state = self.run, self.state
        state.generators.activate(generators.derive_seed(run.seed, "training", run.ranks.data_parallel.rank, run.step))
        run.weight_switch.schedule_free.train()
        self.updater.follow_model()
        self.updater.clear_gradients(self.updater.phases[0].phase)
        # Only for a new budget: a user's schedule may read state that has moved on since it chose the saved rate.
        if state.budget != (budget := (self._max_steps, self._max_epochs)):
            state.budget = budget
            if run.step:
                self.updater.schedulers.refresh()
        self._batches.close()
        self._batches = self._batches_from_state()

    def _batches_from_state(self) -> Batches:
        """The feed is told where the budget ends, so that it fetches no shards for an epoch beyond that."""
        left = self._max_epochs - self.run.epoch
        epochs = max(0, math.ceil(left)) if left < sys.maxsize else None
        return self.feed.from_position(self.state.data.position, epochs, self.options.accumulate)

    def _is_finished(self) -> bool:
        return self.run.step >= self._max_steps or self.run.epoch >= self._max_epochs

    def _is_beyond_budget(self) -> bool:
        """Tell whether a later call of `fit`, perhaps with other data, has taken the run past the end of this one."""
        run = self.run
        return run.step > self._max_steps or (run.epoch, run.step) > (self._max_epochs, self.state.epoch_start_step)

    def _is_preempted(self, requests: Requests) -> bool:
        """Tell whether the run is being stopped while it still has steps or a validation to make."""
        return requests.unfinished and (not self._is_finished() or self._must_validate())

    def _must_validate(self) -> bool:
        if self.validation is None or self.state.last_validated_step == self.run.step:
            return False
        return self.state.validation_due or self._is_finished()

    def _validate(self) -> None:
        run, state = self.run, self.state
        assert self.validation is not None
        if (scores := self.validation.score(self.preemption)) is None:
            return
        # A validation that is made only because the run ends must not change a run that is extended later.
        run.closing_validation = not state.validation_due
        state.last_validated_step, state.validation_due = run.step, False
        if self.saver is not None and self.saver.saved_step == run.step:
            run.request_checkpoint()  # The one that exists lacks these metrics, which `keep_best` may rank it by.
        self.updater.schedulers.after_validation(run, run.end_validation(scores))
        if self._best is not None:
            self._best.check_after_validation()
            self._best.save_if_best()

    def _roll_back(self, bad_steps: int) -> None:
        """Load the newest checkpoint from before the last `bad_steps` steps, and drop those steps' batches."""
        run, state, settings = self.run, self.state, self.state.settings
        if self.saver is None:
            raise ValueError("A rollback was requested, but the trainer has no checkpointer.")
        if state.parent is not None:  # A branch has no checkpoint from before its start.
            bad_steps = min(bad_steps, run.step - state.parent["step"])
        # Loading overwrites all of these, and they must outlast the rollback.
        from_step, rollbacks, fixed, free = run.step, run.rollbacks, settings.fixed, settings.free
        bad_batches, history = state.last_global_batches(bad_steps), state.rollback_history
        dropped = sorted(state.dropped_global_batches + bad_batches)
        self.saver.rewind(max(from_step - bad_steps, 0))
        if differences(settings.fixed, fixed):
            raise ValueError(f"A rollback cannot go back to step {run.step}, which was trained on other data.")
        self._check_groups()
        run.rollbacks, state.dropped_global_batches = rollbacks + 1, dropped
        settings.take(run.step, fixed, free)
        state.rollback_history = [*history, (run.step, bad_batches)]
        run.log_event("rollback", step=from_step, to_step=run.step, bad_steps=bad_steps, earlier_rollbacks=rollbacks)
        if run.is_main:
            message = "Rolled back from step %d to step %d; the batches of the last %d steps will be left out."
            log.warning(message, from_step, run.step, bad_steps)
        self._has_stepped = False
        self._go_on_from_state()
        run.fire("on_restore")
