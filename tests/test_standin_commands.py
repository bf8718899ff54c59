"""Both models' commands on a stand-in accelerator that has MPS's rules. None is a GPU test."""

import sys

import standin_device
from resumable import assert_same_bits
from safetensors.torch import load_file, save_file
from workspace import ROOT

from treadle.flowaudio.cli import main as flowaudio_main
from treadle.flowaudio.training import data as flowaudio_data
from treadle.videotokenizer.cli import main as videotokenizer_main
from treadle.videotokenizer.losses import perceptual

sys.path += [str(ROOT / "packages/flowaudio/tests"), str(ROOT / "packages/videotokenizer/tests")]
import flowaudio_train_media
import training_fixtures

ON_DEVICE = ("--device", standin_device.NAME)


def succeeds(main, *arguments):
    """Run a command, and check that it used the device."""
    standin_device.waits.clear()
    assert main([str(argument) for argument in arguments]) == 0
    assert standin_device.waits["read"] > 0


def train_whole_and_resumed(main, folder, settings):
    settings = [*settings, f"device={standin_device.NAME}", "optimizer.decay=constant"]
    for name, steps in [("whole", 2), ("resumed", 1), ("resumed", 2)]:
        succeeds(main, "train", *settings, f"run_dir={folder / name}", f"steps={steps}")
    assert_same_bits(*(load_file(folder / name / "model/model.safetensors") for name in ("whole", "resumed")))


def use_the_tokenizer(folder):
    standin_device.register(mps_rules=True)
    main, videos, vgg = videotokenizer_main, training_fixtures.two_videos(folder / "videos"), folder / "vgg.safetensors"
    perceptual._VGG_STAGES = ((4,),) * 5  # A narrow VGG, whose maps have the real one's sizes.
    save_file(perceptual.VGG16Features().state_dict(), vgg)
    losses = [f"losses.{name}.weight=0.1" for name in ("perceptual", "gram", "flow", "consistency", "adversarial")]
    # Neither VGG's last maps nor the discriminator's scores divide 20 pixels.
    sizes = ["clips.crop=20", "losses.window_frames=4", "global_batch=1", *training_fixtures.SHALLOW]
    settings = [*training_fixtures.SMALL, *losses, *sizes, f"losses.backbone={vgg}", f"data={videos}"]
    train_whole_and_resumed(main, folder, settings)
    model = ("--model", folder / "resumed", *ON_DEVICE)
    succeeds(main, "evaluate", videos, *model, "--max-frames", 5, "--perceptual", vgg)
    succeeds(main, "reconstruct", videos / "rabbit.mkv", *model, "-o", folder / "again.mkv")
    succeeds(main, "encode", videos, *model, "-o", folder / "set", "--crop", 16, "--clip-frames", 5)
    succeeds(main, "export", *model, "-o", folder / "export", "--shape", "1,3,5,16,16", "--formats", "folder", "jit")


def test_the_tokenizer_trains_resumes_codes_and_exports(launch, tmp_path):
    launch(use_the_tokenizer, tmp_path).results()


def use_flowaudio(folder):
    standin_device.register(mps_rules=True)
    flowaudio_data._MIN_VALIDATION_ITEMS = 4
    main, media, store = flowaudio_main, flowaudio_train_media.write_media(folder / "media"), folder / "store"
    succeeds(main, "extract", media, "-o", store, *ON_DEVICE, "--config", *flowaudio_train_media.TINY)
    watched = ["previews.count=1", "previews.every=2", "inference.every=2", "ema.snapshot_every=1"]
    train_whole_and_resumed(main, folder, [*flowaudio_train_media.QUICK, *watched, f"data={store}"])
    model = ("--model", folder / "resumed", "--steps", 2, *ON_DEVICE)
    succeeds(main, "generate", *model, "--video", media / "video0.mkv", "--prompt", "a bang", "-o", folder / "a.wav")


def test_flowaudio_extracts_trains_resumes_and_generates(launch, tmp_path):
    launch(use_flowaudio, tmp_path).results()
