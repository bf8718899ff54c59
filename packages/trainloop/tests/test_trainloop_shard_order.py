"""The shuffle of shards, and what it asks of storage."""

import itertools
import multiprocessing
import os
import random
import resource
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from shard_parts import FORMATS, as_row, id_of, serving, write_shard, write_shards
from torch import nn
from torch.utils.data import ConcatDataset, Subset, random_split

from treadle.trainloop import Callback, Loader, Mix, Packed, Shards, Trainer
from treadle.trainloop.data.order.mix import interleave, interleaved_between
from treadle.trainloop.data.order.windows import Windows
from treadle.trainloop.data.shards import files
from treadle.trainloop.data.shards.layout import Layout


def epoch(loader):
    return [sample for batch in loader for sample in batch]


def most_in_use(shards):
    """The most shards that have been begun and not finished, in a sequence of the shards of samples."""
    left, begun, most = Counter(shards), set(), 0
    for shard in shards:
        begun.add(shard)
        most = max(most, len(begun))
        left[shard] -= 1
        if not left[shard]:
            begun.remove(shard)
    return most


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    counts=st.lists(st.integers(0, 40), min_size=1, max_size=14).filter(any),
    window=st.integers(1, 6),
    key=st.integers(0, 2**64 - 1),
)
def test_a_pass_has_each_sample_once_within_the_window(counts, window, key):
    windows = Windows(Layout(SimpleNamespace(), window, np.array(counts)), key)
    order = windows.samples_at(np.arange(sum(counts)))
    assert sorted(order) == list(range(sum(counts)))
    assert np.array_equal(windows.samples_at(np.arange(sum(counts))[::-3]), order[::-3])
    shards = np.repeat(np.arange(len(counts)), counts)[order].tolist()
    assert most_in_use(shards) <= window
    assert all(shard in windows.shards[windows.in_use(at, at)] for at, shard in enumerate(shards))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(counts=st.lists(st.integers(0, 150), min_size=1, max_size=4).filter(any), data=st.data())
def test_a_mix_with_shards_fills_each_slot_once_and_knows_which_come_when(counts, data):
    slots = interleave(np.arange(sum(counts)), counts, 5)
    assert sorted(slots) == list(range(sum(counts)))
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, sum(counts))] * 2)))
    ranges = zip(itertools.accumulate(counts, initial=0), interleaved_between(start, stop, counts), strict=False)
    allowed = {first + slot for first, own in ranges for slot in own}
    assert set(slots[start:stop]) <= allowed
    assert len(allowed) < stop - start + 128


def test_the_order_never_changes(tmp_path):
    """Checkpoints store only a position in it."""
    shards = Shards(write_shards(tmp_path, "jsonl", [30, 10, 20, 40, 25]), id_of, window=2)
    lengths = [1 + number % 7 for number in range(125)]
    loaders = [
        Loader(shards, 6, shuffle=True, collate_fn=list),
        Loader(Mix([shards, range(-9, 0)], [2, 1]), 6, shuffle=True, collate_fn=list),
        Loader(shards, lengths=lengths, max_tokens=24, shuffle=True, collate_fn=list),
    ]
    assert [list(loader)[8] for loader in loaders] == [
        [6, 38, 35, 33, 9, 27],
        [80, -2, 85, 14, 81, -7],
        [103, 5, 33, 12],
    ]


def test_data_sorted_by_class_is_mixed_as_far_as_the_window_reaches(tmp_path):
    pattern = write_shards(tmp_path, "jsonl", [200] * 40)
    classes = {}
    for window in (1, 16, 40):
        loader = Loader(Shards(pattern, id_of, window=window), 64, shuffle=True)
        first, second = ([batch.numpy() for batch in loader] for _ in range(2))
        classes[window] = np.mean([len(set(batch // 200)) for batch in first])
        following = [set(itertools.pairwise(np.concatenate(each))) for each in (first, second)]
        assert len(following[0] & following[1]) < 80  # Of 7,999 pairs, chance repeats 40 at a window of 1.
        assert abs(np.corrcoef(np.arange(200), [n for n in np.concatenate(first) if n < 200])[0, 1]) < 0.25
    assert classes[1] < 1.5
    assert classes[16] > 14
    assert classes[40] == pytest.approx(40 * (1 - (39 / 40) ** 64), rel=0.03)  # That of a perfect shuffle.


class Wrapper:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


def test_subsets_wrappers_and_mixes_keep_to_the_window(tmp_path):
    shards = Shards(write_shards(tmp_path, "jsonl", [100] * 20), id_of, window=3)
    part = random_split(shards, [0.7, 0.3], torch.Generator().manual_seed(0))[0]
    for dataset in (Wrapper(shards), part, Subset(Wrapper(part), range(0, 1400, 2)), Subset(shards, [5, -1, 5] * 9)):
        seen = epoch(Loader(dataset, 50, shuffle=True, collate_fn=list))
        assert sorted(seen) == sorted(dataset[index] for index in range(len(dataset)))
        assert most_in_use([number // 100 for number in seen]) <= 3

    loader = Loader(Mix([range(-50, 0), shards], [1, 4], length=1250), 50, shuffle=True, collate_fn=list)
    seen = epoch(loader) + epoch(loader)
    assert Counter(seen) == dict.fromkeys(range(2000), 1) | dict.fromkeys(range(-50, 0), 10)
    assert most_in_use([number // 100 for number in seen if number >= 0]) <= 4
    assert all(3 <= sum(number < 0 for number in batch) <= 17 for batch in loader)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("weights", [None, [1] * 600], ids=["shuffled", "at random"])
def test_open_files_are_bounded(kind, weights, tmp_path):
    shards = Shards(write_shards(tmp_path, kind, [10] * 60), id_of, window=3, cache_dir=tmp_path)
    opened = lambda: len(os.listdir("/proc/self/fd"))  # noqa: E731, PTH208
    before = opened()
    assert max(opened() for _ in Loader(shards, 4, shuffle=True, weights=weights)) <= before + 9
    assert opened() <= before + (3 if weights else 0)


def open_more_than_allowed(pattern):
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    with pytest.raises(OSError, match=r"window of 150 shards. Raise `ulimit -n`"):
        list(Loader(Shards(pattern, window=150), 300, shuffle=True))


def test_a_window_beyond_the_limit_on_open_files_is_named(launch, tmp_path):
    launch(open_more_than_allowed, write_shards(tmp_path, "jsonl", [2] * 150)).results()


def test_a_dataset_that_keeps_itself_as_its_dataset_is_read():
    class Numbers(list):
        pass

    numbers = Numbers(range(3))
    numbers.dataset = numbers
    assert epoch(Loader(numbers, collate_fn=list)) == [0, 1, 2]


def padded_row(number):
    return {"id": number, "input_ids": [number] * (1 + number % 5), "text": "x" * 300}


def cached_bytes(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in {"copy", "download"} & set(names):
            try:
                total += Path(parent, name).stat().st_size
            except FileNotFoundError:
                continue
    return total


@pytest.fixture
def served(tmp_path):
    """24 shards of 100 samples behind a URL, with `options` for a cache that holds 8 of them."""
    write_shards(tmp_path / "set", "jsonl", [100] * 24, padded_row)
    with serving(tmp_path / "set") as server:
        server.limit = 8 * max(path.stat().st_size for path in (tmp_path / "set").iterdir())
        server.pattern = f"{server.url}/{{000..023}}.jsonl"
        server.options = {"window": 4, "index_dir": tmp_path / "index", "cache_gb": server.limit / 1e9}
        Shards(server.pattern, **server.options, cache_dir=tmp_path / "first")
        assert set(server.downloads.values()) == {1}
        server.downloads.clear()
        server.options["cache_dir"] = tmp_path / "cache"
        yield server


class SlowRank(Callback):
    """Holds rank 1 back between two steps, so that rank 0 reads as far ahead of it as it can."""

    makes_requests = False  # Otherwise rank 0 would wait for it after each step.

    def on_step_end(self, run, batch, result):
        time.sleep(0.1 * run.rank)


def train_an_epoch(pattern, options, way):
    shards, seen = Shards(pattern, as_row, **options), []
    lengths = [1 + number % 5 for number in range(2400)]
    dataset, batching = {
        "plain": lambda: (shards, {"batch_size": 8}),
        "mixed": lambda: (Mix([shards, [{"input_ids": []}]], [4, 1], length=3000), {"batch_size": 8}),
        "packed": lambda: (Packed(shards, 16, lengths=lengths, pad_id=9999), {"batch_size": 2}),
        "by length": lambda: (shards, {"lengths": lengths, "max_tokens": 6}),
    }[way]()

    def step(model, batch):
        seen.extend(int(token) for sample in batch for token in sample["input_ids"] if token != 9999)
        return model.weight.sum()

    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer = Trainer(model, optimizer, step, accumulate=8, callbacks=[SlowRank()], device="cpu")
    trainer.fit(Loader(dataset, shuffle=True, workers=2, collate_fn=list, **batching), epochs=1)
    return seen


@pytest.mark.parametrize("way", ["plain", "mixed", "packed", "by length"])
def test_a_node_fetches_each_shard_once_into_a_cache_of_bounded_size(way, served, launch, tmp_path):
    if way == "by length":  # The pools that are sorted by length reach over several more shards.
        served.limit, served.options["cache_gb"] = 1.5 * served.limit, 1.5 * served.options["cache_gb"]
    sizes = []
    served.on_download = lambda: sizes.append(cached_bytes(tmp_path / "cache"))
    job = launch(train_an_epoch, served.pattern, served.options, way, ranks=2)
    assert Counter(itertools.chain(*job.results())) == {number: 1 + number % 5 for number in range(2400)}
    assert served.downloads == {f"/{number:03}.jsonl": 1 for number in range(24)}
    assert max(*sizes, cached_bytes(tmp_path / "cache")) <= served.limit
    assert "Warning" not in job.stderr()


@pytest.mark.parametrize("shuffle", [False, True])
def test_shards_are_fetched_before_they_are_read(shuffle, served):
    batches = iter(Loader(Shards(served.pattern, id_of, **served.options), 4, shuffle=shuffle))
    next(batches)
    while len(served.downloads) < (7 if shuffle else 5):  # The window, and as many more as there is room for.
        time.sleep(0.01)
    batches.close()
    assert set(served.downloads.values()) == {1}


def test_a_resume_fetches_only_the_shards_at_its_position(served):
    loader = Loader(Shards(served.pattern, id_of, **served.options), 10, shuffle=True)
    loader.load_state_dict({"epoch": 3, "offset": 2380})
    assert len(epoch(loader)) == 20
    assert served.downloads.total() <= 4


def augmented(sample):
    return id_of(sample), random.random(), np.random.rand(), torch.rand(()).item()


def test_failed_downloads_are_tried_again_and_change_no_sample(served, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PAUSES_S", (0.01,) * 4)
    served.failures = iter(["busy", "cut", None, "cut", "busy"])
    sets = Shards(served.pattern, augmented, **served.options), Shards(tmp_path / "set", augmented, window=4)
    remote, local = (epoch(Loader(each, 50, shuffle=True, collate_fn=list)) for each in sets)
    assert remote == local
    assert served.downloads.total() == 24 + 4
    assert sets[0].fingerprint == sets[1].fingerprint


def test_a_busy_server_is_not_taken_for_one_that_lacks_the_shard(served, monkeypatch):
    monkeypatch.setattr(files, "_PAUSES_S", (0.01,) * 4)
    served.failures, served.answers_head = iter(["busy"] * 3), False
    assert len(Shards(f"{served.url}/000.jsonl", **served.options)) == 100


def test_an_outage_or_a_changed_shard_is_named_and_never_skipped(served, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PAUSES_S", (0.01,) * 4)
    loader = Loader(Shards(served.pattern, id_of, **served.options), max_bad_samples=10**6)
    write_shard(tmp_path / "set/001.jsonl", [{"id": 0}])
    served.failures = itertools.repeat("busy")
    with pytest.raises(OSError, match=f"Could not fetch {served.url}/000.jsonl: .*503"):
        list(loader)
    served.failures = iter(())
    (tmp_path / "set/000.jsonl").rename(tmp_path / "gone")
    with pytest.raises(FileNotFoundError, match=r"000.jsonl"):
        list(loader)
    (tmp_path / "gone").rename(tmp_path / "set/000.jsonl")
    with pytest.raises(OSError, match=r"001.jsonl has changed"):
        list(loader)


def test_a_query_tells_shards_apart_unless_it_is_a_signature(served):
    for query in ("?part=1", "?part=2", "?Expires=1&Signature=a", "?Expires=2&Signature=b"):
        Shards(f"{served.url}/000.jsonl{query}", **served.options)
    assert list(served.downloads) == ["/000.jsonl?part=1", "/000.jsonl?part=2"]  # The plain URL is indexed already.


def test_reading_that_would_fetch_shards_again_and_again_is_refused(served):
    shards = Shards(served.pattern, **served.options)
    with pytest.raises(ValueError, match=r"in use at a time take .* GB unpacked.* lower window"):
        Loader(Shards(served.pattern, **served.options | {"window": 9}), shuffle=True)
    with pytest.raises(ValueError, match="in use at a time"):
        Loader(Mix([shards] * 3, [1, 1, 1]), shuffle=True)
    for dataset, options in [
        (shards, {"weights": [1] * 2400}),
        (ConcatDataset([shards, range(5)]), {"shuffle": True}),
        (Subset(shards, range(2399, 0, -1)), {}),
    ]:
        with pytest.raises(ValueError, match="read from all shards at once"):
            Loader(dataset, **options)
    assert not served.downloads


def test_single_reads_stay_within_the_cache(served, tmp_path):
    shards = Shards(served.pattern, id_of, **served.options | {"window": 20})
    assert [shards[number] for number in range(0, 2400, 100)] == list(range(0, 2400, 100))
    assert list(shards) == list(range(2400))
    assert 0 < cached_bytes(tmp_path / "cache") <= served.limit


def read_in_spawned_workers(pattern, options):
    multiprocessing.set_start_method("spawn", force=True)
    return epoch(Loader(Shards(pattern, str, **options), 100, shuffle=True, workers=1, collate_fn=list))


def test_workers_that_are_spawned_read_the_same(served, launch):
    (read,) = launch(read_in_spawned_workers, served.pattern, served.options).results()
    assert served.downloads.total() == 24
    assert read == epoch(Loader(Shards(served.pattern, str, **served.options), 100, shuffle=True, collate_fn=list))


def read_first(pattern, options):
    return Shards(pattern, id_of, **options)[0]


def test_a_process_that_is_killed_while_it_downloads_blocks_no_other(served, launch):
    job = launch(read_first, served.pattern, served.options)
    served.on_download = job.processes[0].kill
    assert job.wait() == [-9]
    served.on_download = lambda: None
    assert read_first(served.pattern, served.options) == 0


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_through_fsspec(kind, tmp_path):
    write_shards(tmp_path / "set", kind, [9, 30, 4])
    (tmp_path / "set/.hidden.tar").touch()
    fsspec.filesystem("memory").put(str(tmp_path / "set"), url := f"memory://{tmp_path.name}", recursive=True)
    with serving(tmp_path / "set") as server:
        for source in (
            url,
            f"{url}/*.{kind}",
            server.url,
            f"{server.url}/",
            f"{server.url}/*.{kind}",
            f"{server.url}/{{000..002}}.{kind}?key=1",
        ):
            shards = Shards(source, id_of, cache_dir=tmp_path, index_dir=tmp_path / "index")
            assert sorted(epoch(Loader(shards, 8, shuffle=True, collate_fn=list))) == list(range(43))
            assert shards.locate(9) in [(f"{root}/001.{kind}", 0) for root in (url, server.url)]
        with pytest.raises(FileNotFoundError, match=f"No such shard: .*003.{kind}"):
            Shards(f"{server.url}/003.{kind}")
