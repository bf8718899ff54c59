"""What may change during a run or between two scripts: a resume is exact, or names the difference."""

import pytest
from resumable import Noisy, build, fit, hooks
from torch.utils.data import ConcatDataset, Subset

from treadle.trainloop import Loader, Mix


def marked(fingerprint):
    dataset = Noisy()
    if fingerprint is not None:
        dataset.fingerprint = fingerprint
    return dataset


WRAPPERS = {
    "data.dataset": lambda dataset: dataset,
    "data.dataset.datasets[1]": lambda dataset: Mix([Noisy(5), dataset], [1, 1]),
    "data.dataset.dataset.datasets[0]": lambda dataset: Subset(ConcatDataset([dataset]), range(9)),
}


@pytest.mark.parametrize("path", WRAPPERS)
def test_other_data_of_the_same_length_is_refused_by_its_fingerprint(path, tmp_path):
    def data(fingerprint):
        return Loader(WRAPPERS[path](marked(fingerprint)), 3)

    fit(build(tmp_path), 1, data=data("cats"))
    with pytest.raises(ValueError, match="cannot go on") as refusal:
        fit(build(tmp_path), 2, data=data("dogs"))
    assert f"the fingerprint of {path} was cats and is now dogs" in str(refusal.value)
    with pytest.warns(UserWarning, match="was cats and is now dogs"):
        assert build(tmp_path).fit(data("dogs"), steps=2, new_data=True).step == 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("before", "after"), [(None, "cats"), ("cats", None), ("cats", "cats")])
def test_a_fingerprint_on_one_side_only_stops_neither_a_resume_nor_a_rollback(before, after, tmp_path):
    once = hooks(on_step_end=lambda run, *unused: (run.step, run.rollbacks) == (2, 0) and run.request_rollback())
    fit(build(tmp_path, callbacks=[once]), 1, data=Loader(marked(before), 3))
    outcome = fit(build(tmp_path, callbacks=[once]), 2, data=Loader(marked(after), 3))
    assert (outcome["seen"][1][0], outcome["counters"]["rollbacks"]) == (
        15,
        1,
    )  # The third global batch ends with 15 to 17.
