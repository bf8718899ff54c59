import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.flowaudio.data.media import SAMPLE_SOUNDS, list_media, sample_media
from treadle.videotokenizer.video.captions.rows import read_captions

WANTED = {"007.wav": "rain, then thunder", "dogs/a.b.mp4": "un chien aboie très fort"}
DOG = WANTED["dogs/a.b.mp4"]


def folder_with(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def captions_of(folder, table=None):
    return {file.name: file.caption for file in list_media(folder, table).files}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("captions.csv", f'file,caption\n007.wav,"rain, then thunder"\ndogs/a.b.mp4,{DOG}\n'),
        ("Captions.CSV", f"\ufeffID;Label\r\n007;rain, then thunder\r\na.b;{DOG}"),
        ("captions.csv", f"My sounds, 2024;;\n;;\n\nFile Name;CAPTION;\n\n7;rain, then thunder;\n;;\nA.B.MP4;{DOG};\n"),
        ("captions.csv", f'sep=,\rtext, path\r"rain,\n  then thunder", 7.0\r{DOG}, C:\\media\\dogs\\a.b.mp4\r'),
        ("captions.tsv", f"id\tstart\tlabel\n./007.wav\t3\train, then thunder \ndogs/a.b\t\t{DOG}\n"),
        (
            "metadata.jsonl",
            f'\ufeff{{"id": 7, "Caption": "rain, then thunder"}}\r\n\r\n{{"file_name": "a.b", "text": "{DOG}"}}',
        ),
    ],
)
def test_tables_as_people_save_them_give_the_same_captions(tmp_path, name, text):
    (folder_with(tmp_path, *WANTED) / name).write_bytes(text.encode())
    assert captions_of(tmp_path) == WANTED


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=12), max_size=4),
    st.sampled_from(",;\t|"),
)
def test_any_caption_survives_a_spreadsheet(tmp_path_factory, texts, separator):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows([("id", "caption"), *enumerate(texts)])
    path = tmp_path_factory.mktemp("table") / "captions.csv"
    path.write_bytes(buffer.getvalue().encode("utf-8-sig"))
    wanted = [(str(index), " ".join(text.split())) for index, text in enumerate(texts) if text.strip()]
    assert [(row.name, *row.texts) for row in read_captions(path)] == wanted


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("id,caption\n007,café".encode("cp1252"), "not UTF-8 text .byte 0xe9"),
        ("id,caption\n007,rain".encode("utf-16"), "not UTF-8"),
        ("id,caption\n007,rain".encode("utf-16-le"), "not UTF-8"),
        (b"007,rain\n", "no header row"),
        (b"id,caption\n007,rain, then thunder\n", "line 2: more cells"),
        (b'id,caption\n007,"rain\n07,wind\n', "line 2: .*quotation marks"),
        (b"id,start,caption\n007,0,rain\n007,30,wind\n", "line 2 and line 3 describe 007.wav from different times"),
        (b"id,caption\n7,rain\n", "'7' may mean 007.wav or 07.wav"),
        (b"id,caption\n,rain\n", "line 2: .* no file name"),
        (b"id,caption\nother,rain\n", "No id .* names a media file"),
    ],
)
def test_a_table_that_is_unclear_is_refused_with_the_cause(tmp_path, data, cause):
    (folder_with(tmp_path, "007.wav", "07.wav") / "captions.csv").write_bytes(data)
    with pytest.raises(ValueError, match=cause):
        list_media(tmp_path)


def test_an_exact_name_wins_over_a_number_or_another_letter_case(tmp_path):
    (folder_with(tmp_path, "007.wav", "7.wav", "1e5.wav") / "t.csv").write_text("id,caption\n7,a\n007,b\n1e5,c")
    assert captions_of(tmp_path, tmp_path / "t.csv") == {"7.wav": "a", "007.wav": "b", "1e5.wav": "c"}


def test_text_files_beside_the_media_and_whatever_does_not_pair_up(tmp_path):
    folder_with(tmp_path, "a.wav", "b.mp4", "c.flac", "d.WAV", "._a.wav", "notes.pdf")
    (tmp_path / "a.txt").write_bytes("\ufeff\r\n A bee. \r\nfr.utf8=Une abeille.\r\n".encode())
    (tmp_path / "b.mp4.TXT").write_text("a bang")
    (tmp_path / "c.txt").write_text("loses to the table")
    (tmp_path / "lost.txt").write_text("nobody's")
    (tmp_path / "captions.csv").write_text("id,caption\nc,a chime\ngone,a ghost\nd,\n")
    assert captions_of(tmp_path) == {"a.wav": "A bee.", "b.mp4": "a bang", "c.flac": "a chime", "d.WAV": ""}
    assert list_media(tmp_path).notes == {
        "captions with no file": ["gone", "lost.txt"],
        "files with no caption": ["d.WAV"],
        "caption files of several lines, of which the first is used": ["a.txt"],
    }


def test_linked_folders_are_listed_once_and_generated_sound_is_not(tmp_path):
    media = folder_with(tmp_path / "media", "a.wav", "run/config.yaml", "run/checkpoints/x", "run/inference/b.flac")
    (media / "linked").symlink_to(folder_with(tmp_path / "elsewhere", "c.wav"))
    (media / "loop").symlink_to(media)
    assert list(captions_of(media)) == ["a.wav", "linked/c.wav"]


def test_every_sample_has_a_caption_and_a_credit():
    files = sample_media().files
    assert len(files) == 99
    assert all(file.caption and file.path.is_file() for file in files)
    rows = list(csv.DictReader((SAMPLE_SOUNDS / "captions.csv").read_text().splitlines()))
    assert all(row["recorded_by"] and "freesound.org" in row["source"] for row in rows)
    assert "CC0" in (SAMPLE_SOUNDS / "ATTRIBUTION.md").read_text()
