"""Peak memory of `flowaudio generate` for a video ten times as long, and for one in 4K; then the command at full size.

For the first, the model is MMAudio's stack with the tests' tiny stand-in weights. Frames and sound have their real
sizes, and no gigabytes of weights hide a growth. For the last, weights are random and only CLIP is tiny.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from _commands import measure

PREPARE = """
import sys
from pathlib import Path
sys.path.insert(0, sys.argv[1])
from flowaudio_standins import write_clip_model, write_mmaudio_files, write_steady_video
import torch
from treadle.flowaudio.networks import flow, synchformer, vae, vocoder
write_mmaudio_files(Path("model"))
write_clip_model(Path("full/DFN5B-CLIP-ViT-H-14-378"), text_width=1024, projection=1024)
for name, state in {
    "mmaudio_small_16k.pth": flow.FlowNetwork(flow.PRESETS["small_16k"]).state_dict(),
    "v1-16.pth": vae.AudioVAE(vae.PRESETS["vae_16k"]).state_dict(),
    "best_netG.pt": {"generator": vocoder.Vocoder(vocoder.PRESETS["vocoder_16k"]).state_dict()},
    "synchformer_state_dict.pth": synchformer.Synchformer(synchformer.PRESETS["synchformer"]).state_dict(),
}.items():
    torch.save(state, f"full/{name}")
write_steady_video("8s.mp4", 8, size=(360, 640))
write_steady_video("80s.mp4", 80, size=(360, 640))
write_steady_video("8s-4K.mp4", 8, rate=5, size=(2160, 3840))
"""


def peak_mb(folder, video):
    options = f"generate --model model --video {video} --prompt rain --steps 2 --device cpu -o out.mp4".split()
    return measure("flowaudio", *options, folder=folder).peak_mb


def main():
    tests = Path(__file__).resolve().parents[1] / "packages/flowaudio/tests"
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", PREPARE, tests], cwd=folder, check=True)
        peaks = {video: peak_mb(folder, video) for video in ("8s.mp4", "80s.mp4", "8s-4K.mp4")}
        common = ["generate", "--model=full", "--prompt=rain", "--device=cpu"]
        cases = {"prompt alone": ["-o", "out.flac"], "with 8s.mp4": ["--video=8s.mp4", "-o", "out.mp4"]}
        costs = {name: measure("flowaudio", *common, *options, folder=folder) for name, options in cases.items()}
    for name, cost in costs.items():
        print(f"small_16k at full size, {name}: {cost.wall_s:.0f} s, {cost.peak_mb:.0f} MB")
    for video, peak in peaks.items():
        print(f"{video:10} {peak:6.0f} MB   {peak / peaks['8s.mp4']:.2f}x")


if __name__ == "__main__":
    main()
