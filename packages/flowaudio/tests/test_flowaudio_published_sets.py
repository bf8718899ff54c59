"""Captioned sets in the layouts that they are published in, and the several captions of a clip."""

import collections
import json
import os

import pytest
import torch
from flowaudio_train_media import QUICK, flowaudio, tone, write_media, write_sound, write_video

from treadle.flowaudio.data.media import list_media
from treadle.flowaudio.data.store import open_store
from treadle.flowaudio.parts.small_encoders import SmallTextEncoder
from treadle.flowaudio.training import TrainConfig, train
from treadle.flowaudio.training.objective import FlowObjective
from treadle.flowaudio.training.results import FlowResults

AUDIOCAPS = """audiocap_id,youtube_id,start_time,caption
1,-EQByFLFqig,21,rain
2,YQSuFyFm3Lc,0,a train
3,-EQByFLFqig,21,"a man, rain"
"""
VGGSOUND = '--0PQM4-hqg,30,waterfall,train\n--0PQM4-hqg,300,"bee, wasp",test\n--56QUhyDQM,185,tennis,train\n'


def listing(folder, names, tables, table=None, **options):
    for name, text in {**dict.fromkeys(names, ""), **tables}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return list_media(folder, table and folder / table, **options)


def captions(listed):
    return {file.name: [file.caption, *file.more_captions] for file in listed.files}


@pytest.mark.parametrize(
    ("rain", "train"),
    [
        ("-EQByFLFqig", "YQSuFyFm3Lc"),
        ("Y-EQByFLFqig", "YYQSuFyFm3Lc"),
        ("-EQByFLFqig_21", "YQSuFyFm3Lc_0"),
        ("test/-EQByFLFqig_21000_31000", "test/YQSuFyFm3Lc_0_10000"),
        ("Y-EQByFLFqig_21.000_31.000", "YYQSuFyFm3Lc_0.000_10.000"),
    ],
)
def test_audiocaps_under_the_names_that_downloaders_give(tmp_path, rain, train):
    listed = listing(tmp_path, [f"{rain}.wav", f"{train}.wav"], {"test.csv": AUDIOCAPS}, "test.csv")
    assert captions(listed) == {f"{rain}.wav": ["rain", "a man, rain"], f"{train}.wav": ["a train"]}


def test_audiocaps_by_its_own_ids(tmp_path):
    listed = listing(tmp_path, ["2.wav"], {"test.csv": AUDIOCAPS}, "test.csv")
    assert (captions(listed), listed.notes) == ({"2.wav": ["a train"]}, {"captions with no file": ["-EQByFLFqig"]})


def test_clotho_has_five_columns_and_names_that_begin_with_a_space(tmp_path):
    header = "file_name,caption_1,caption_2,caption_3,caption_4,caption_5"
    table = {"captions.csv": f"{header}\n Birds.wav,a,b,c,d,e\nx.wav,f,,g,f,h\n"}
    names = [" Birds.wav", "x.wav"]
    assert captions(listing(tmp_path, names, table)) == {" Birds.wav": [*"abcde"], "x.wav": [*"fgh"]}
    assert captions(listing(tmp_path, names, table, as_first_release=True)) == {" Birds.wav": [""], "x.wav": ["f"]}


def test_vggsound_has_no_header_and_several_clips_of_a_video(tmp_path):
    names = ["--0PQM4-hqg_000030.mp4", "--0PQM4-hqg_000300.mp4"]
    listed = listing(tmp_path, names, {"vggsound.csv": VGGSOUND}, "vggsound.csv")
    assert captions(listed) == {names[0]: ["waterfall"], names[1]: ["bee, wasp"]}
    assert list(listed.notes.values()) == [["--56QUhyDQM"], [names[1]]]
    with pytest.raises(ValueError, match="line 4: more cells"):
        listing(tmp_path, names, {"vggsound.csv": VGGSOUND + "a,1,b,c,d"}, "vggsound.csv")


def test_wavcaps_is_one_json_object_whose_ids_name_the_files(tmp_path):
    rows = [
        {"id": "Yb0RFKhbpFJA.wav", "caption": "wind", "audio": "wav_path", "duration": 10.0},
        {
            "id": "180913",
            "file_name": "UK.wav",
            "tags": ["x"],
            "description": "y",
            "caption": "a ring",
            "audio": "wav_path",
        },
    ]
    table = {"final.json": json.dumps({"num_captions_per_audio": 1, "data": rows}, indent=1)}
    listed = listing(tmp_path, ["Yb0RFKhbpFJA.flac", "180913.flac"], table, "final.json")
    assert captions(listed) == {"Yb0RFKhbpFJA.flac": ["wind"], "180913.flac": ["a ring"]}


def test_hugging_face_has_a_table_in_each_split_s_folder(tmp_path):
    tables = {
        "train/metadata.csv": "file_name,transcription\ndata/0.wav,one\ndata/1.wav,lost\n",
        "test/metadata.jsonl": '{"file_name": "data/0.wav", "text": ["two", "three"]}\n',
        "tags/metadata.jsonl": '{"file_name": "0.wav", "label": ["dog", "bark"]}\n',
        "other/metadata.csv": "file_name,licence\n0.wav,CC0\n",
    }
    listed = listing(tmp_path, ["train/data/0.wav", "test/data/0.wav", "tags/0.wav", "other/0.wav"], tables)
    assert list(captions(listed).values()) == [[""], ["dog, bark"], ["two", "three"], ["one"]]
    assert listed.notes["captions with no file"] == ["train/data/1.wav"]
    assert "other/metadata.csv has no header row" in listed.notes["tables that give no captions"][0]


@pytest.fixture
def texts_seen(tmp_path, monkeypatch):
    """Runs on three files of three captions each, and returns the captions of the training and validation batches."""
    monkeypatch.setattr("treadle.flowaudio.training.data._MIN_VALIDATION_ITEMS", 4)
    media = write_media(tmp_path / "media", videos=0, sounds=3)
    words = [f"{word}{number}" for number in range(3) for word in ("first", "second", "third")]
    rows = [f"sound{number},{','.join(words[3 * number : 3 * number + 3])}" for number in range(3)]
    (media / "captions.csv").write_text("\n".join(["id,caption_1,caption_2,caption_3", *rows]))
    arrays, loss = SmallTextEncoder(None).encode(words), FlowObjective.loss
    base = [*QUICK, "global_batch=30", "ema.tracked=[]", f"data={media}"]

    def run(name, *settings):
        seen = {True: [], False: []}

        def watched(self, network, batch):
            seen[torch.is_grad_enabled()] += [
                words[[text.equal(x) for x in arrays].index(True)] for text in batch["text"]
            ]
            return loss(self, network, batch)

        monkeypatch.setattr(FlowObjective, "loss", watched)
        train(TrainConfig.from_arguments(*base, f"run_dir={tmp_path / name}", *settings))
        return seen[True], seen[False]

    return run


def test_each_use_draws_a_caption_and_a_resume_draws_the_same(texts_seen):
    whole, validated = texts_seen("whole", "steps=4")
    counts = collections.Counter(whole)
    assert len(counts) == 6 and min(counts.values()) > 10
    assert len(set(validated)) == 1 and validated[0].startswith("first")
    assert texts_seen("broken", "steps=2")[0] + texts_seen("broken", "steps=4", "workers=1")[0] == whole


def test_a_run_that_the_first_release_began_goes_on_with_its_one_caption(texts_seen):
    with pytest.MonkeyPatch.context() as patch:
        state_dict = FlowResults.state_dict
        patch.setattr("treadle.flowaudio.training.recipe.began_in_first_release", lambda folder: True)
        patch.setattr(FlowResults, "state_dict", lambda self: {k: state_dict(self)[k] for k in ("losses", "data_key")})
        texts_seen("run", "steps=0")
    for steps in (1, 2):
        assert {word[:-1] for word in texts_seen("run", f"steps={steps}")[0]} == {"first"}


def test_every_result_names_what_was_skipped_and_any_file_name_will_do(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("treadle.flowaudio.training.data._MIN_VALIDATION_ITEMS", 1)
    monkeypatch.chdir(tmp_path)
    media, broken = tmp_path / "media", os.fsdecode(b"cass\xe9.wav")
    for number in range(2):
        write_video(media / "a.mkv", [0.1 + 0.1 * number], 0.48)
        (media / "a.mkv").rename(media / os.fsdecode(b"caf\xe9%d.mkv" % number))
    write_sound(media / "hush.wav", 0 * tone(0.1))
    (media / broken).write_text("no sound")
    media = media.rename(os.fsdecode(b"m\xe9dia"))
    watching = ["previews.count=1", "inference.every=1", "sampling.steps=1", "ema.tracked=[]"]
    for command in (
        ["extract", media, "-o", os.fsdecode(b"st\xf6re"), "--config", *QUICK],
        ["train", *QUICK, *watching, "steps=1", f"data={media}", "run_dir=run"],
        ["evaluate", media, "--model", "run", "--steps", 1, "--cache", os.fsdecode(b"c\xe2che"), "-o", "out"],
    ):
        flowaudio(*command)
        out = capsys.readouterr().out
        assert "1 skipped (silent): hush.wav" in out and "cass\\udce9.wav" in out and str(tmp_path) not in out
    assert open_store(tmp_path / os.fsdecode(b"st\xf6re")).read(0, "mean").shape == (16, 8)
    for result in ("run/summary.json", "out/scores.json"):
        assert [skip["source"] for skip in json.loads((tmp_path / result).read_text())["skipped"]] == [
            broken,
            "hush.wav",
        ]
    flowaudio(
        "generate", "--model", "run", "--steps", 1, "--video", min(media.glob("*.mkv")), "-o", os.fsdecode(b"\xe9.mkv")
    )
