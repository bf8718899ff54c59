"""Stills and animations of every common kind, against what Pillow shows."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps, features
from video_fixtures import read_every_way, tone_from

from treadle.videotokenizer.video import add_sound, find_media, probe

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROWS, COLUMNS = np.mgrid[:48, :64]
RGB = Image.fromarray(np.stack([4 * COLUMNS, 5 * ROWS, 255 - 2 * ROWS - 2 * COLUMNS], axis=-1).astype(np.uint8))
RGBA = Image.merge("RGBA", [*RGB.split(), RGB.getchannel("R")])
PICTURES = {
    **{mode: RGBA.convert(mode) for mode in ("RGB", "RGBA", "L", "LA", "1", "CMYK")},
    "YCbCr": RGB.convert("YCbCr"),
    "palette": RGB.quantize(),
    "palette+alpha": RGBA.quantize(),
    "16-bit": Image.fromarray((1000 * COLUMNS).astype(np.uint16)),
}
KINDS = {
    "png": "RGB RGBA L LA 1 palette palette+alpha 16-bit",
    "jpg": "RGB L CMYK",
    "tif": "RGB RGBA L LA 1 CMYK YCbCr palette 16-bit",
    "bmp": "RGB L 1 palette",
    "gif": "palette palette+alpha",
    "webp": "RGB RGBA",
    "avif": "RGB RGBA L",
}


def save(picture, path, **options):
    if path.suffix == ".avif" and "avif" not in features.get_supported():
        pytest.skip("Pillow writes AVIF from 11.3 on.")
    picture.save(path, **options)
    return path


def assert_shows(frame, picture):
    """The frame is the picture, upright and over black, but for the rounding of another decoder."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I"):
        picture = Image.fromarray((np.asarray(picture) / 257).round().astype(np.uint8))
    rgba = np.asarray(picture.convert("RGBA"), float)
    assert frame.shape == (*rgba.shape[:2], 3)
    assert np.abs(frame - rgba[..., :3] * rgba[..., 3:] / 255).mean() < 2.5


def assert_still(path):
    [frame] = read_every_way(path)
    with Image.open(path) as picture:
        assert_shows(frame, picture)


@pytest.mark.parametrize(("suffix", "kind"), [(suffix, kind) for suffix in KINDS for kind in KINDS[suffix].split()])
def test_a_still_is_found_and_read_alone_and_in_a_folder(tmp_path, suffix, kind):
    if kind == "YCbCr":
        pytest.importorskip("PIL", minversion="13")  # An older one cannot read back the TIFF that it writes.
    path = save(PICTURES[kind], tmp_path / f"a.{suffix}")
    assert find_media(tmp_path) == [path]
    assert_still(path)
    if suffix != "gif":
        assert np.array_equal(probe(tmp_path).clip(), probe(path).clip())


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_every_exif_orientation_is_applied(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    assert_still(save(RGBA if suffix == "avif" else RGB, tmp_path / f"a.{suffix}", exif=exif))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("jpeg.tif", {"compression": "jpeg"}),
        ("big.tif", {"big_tiff": True}),
        ("progressive.jpg", {"progressive": True}),
        ("two.mpo", {"save_all": True, "append_images": [ImageOps.flip(RGB)]}),
        ("two.jpg", {"format": "MPO", "save_all": True, "append_images": [ImageOps.flip(RGB)]}),
        ("misnamed.png", {"format": "MPO", "save_all": True, "append_images": [ImageOps.flip(RGB)]}),
    ],
)
def test_rarer_stills(tmp_path, name, options):
    assert_still(save(RGB.copy(), tmp_path / name, **options))


def test_a_photo_may_have_data_after_its_end(tmp_path):
    path = save(RGB, tmp_path / "a.jpg")
    plain = probe(path).clip()
    path.write_bytes(path.read_bytes() + b"A phone's motion clip")
    assert np.array_equal(probe(path).clip(), plain)


def test_a_png_with_a_colour_profile_does_not_crash_the_process(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    path = save(RGB, tmp_path / "screenshot.png", icc_profile=profile)
    code = "import sys; from treadle.videotokenizer.video import probe\nfor _ in range(20): probe(sys.argv[1]).clip()"
    subprocess.run([sys.executable, "-c", code, path], check=True)
    assert_still(path)


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "avif"])
@pytest.mark.parametrize("first", [RGB, RGBA], ids=["opaque", "alpha"])
def test_an_animation_has_its_frames_and_their_times(tmp_path, suffix, first):
    rest = [ImageOps.flip(first), ImageOps.mirror(first)]
    options = {"disposal": 2} if suffix == "gif" else {}
    path = save(first, tmp_path / f"a.{suffix}", save_all=True, append_images=rest, duration=[40, 200, 70], **options)
    video = probe(*find_media(tmp_path))
    assert [*video.times_s, video.duration_s] == pytest.approx([0, 0.04, 0.24, 0.31])
    with Image.open(path) as animation:
        for index, frame in enumerate(read_every_way(path)):
            animation.seek(index)
            assert_shows(frame, animation)
    add_sound(video, tmp_path / "b.mp4", tone_from(0, 1), 16000)
    assert probe(tmp_path / "b.mp4").times_s == pytest.approx(video.times_s, abs=1e-3)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "bmp", "webp", "avif"])
def test_a_cut_off_still_is_refused_as_such(tmp_path, suffix):
    path = save(RGB, tmp_path / f"a.{suffix}")
    path.write_bytes(path.read_bytes()[: int(0.8 * path.stat().st_size)])
    for source in (path, tmp_path):
        with pytest.raises(ValueError, match=rf"a\.{suffix} is cut off"):
            probe(source)


def test_what_is_not_supported_is_named(tmp_path):
    (tmp_path / "photo.HEIC").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(ValueError, match=r"photo\.HEIC is a HEIC image, which is not supported"):
        probe(tmp_path / "photo.HEIC")
    path = save(Image.fromarray(COLUMNS.astype(np.float32)), tmp_path / "depth.tif")
    with pytest.raises(ValueError, match=r"depth\.tif has signed or 32-bit samples"):
        probe(path)
    with pytest.warns(UserWarning, match="HEIC is not supported, so 1 of its images"):
        assert find_media(tmp_path) == [path]
