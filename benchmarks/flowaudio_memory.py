"""Peak memory of `flowaudio generate` for a video ten times as long, and for one in 4K.

The model is MMAudio's stack with the tests' tiny stand-in weights. Frames and sound have their real sizes, and no
gigabytes of weights hide a growth.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

# Made in a child too: on Linux, a process starts with the peak of its parent.
PREPARE = """
import sys
from pathlib import Path
sys.path.insert(0, sys.argv[1])
from flowaudio_standins import write_mmaudio_files, write_steady_video
write_mmaudio_files(Path("model"))
write_steady_video("8s.mp4", 8, size=(360, 640))
write_steady_video("80s.mp4", 80, size=(360, 640))
write_steady_video("8s-4K.mp4", 8, rate=5, size=(2160, 3840))
"""


def peak_mb(folder, video):
    options = f"generate --model model --video {video} --prompt rain --steps 2 --device cpu -o out.mp4".split()
    with subprocess.Popen(
        [sys.executable, "-m", "treadle.flowaudio", *options], cwd=folder, stdout=subprocess.PIPE
    ) as job:
        _, status, usage = os.wait4(job.pid, 0)
        job.returncode = os.waitstatus_to_exitcode(status)
    if job.returncode:
        sys.exit(job.returncode)
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main():
    tests = Path(__file__).resolve().parents[1] / "packages/flowaudio/tests"
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", PREPARE, tests], cwd=folder, check=True)
        peaks = {video: peak_mb(folder, video) for video in ("8s.mp4", "80s.mp4", "8s-4K.mp4")}
    for video, peak in peaks.items():
        print(f"{video:10} {peak:6.0f} MB   {peak / peaks['8s.mp4']:.2f}x")


if __name__ == "__main__":
    main()
