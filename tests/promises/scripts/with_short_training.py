"""Runs the demo, and adds settings to the `train` commands that it starts, whose steps it does not let a user set.

python with_short_training.py DEMO TOKENIZER_SETTINGS FLOWAUDIO_SETTINGS
"""

import runpy
import subprocess
import sys

_, demo, tokenizer, flowaudio = sys.argv
SETTINGS = {"treadle.videotokenizer": tokenizer.split(), "treadle.flowaudio": flowaudio.split()}
run = subprocess.run


def run_briefly(command, **options):
    return run([*command, *(SETTINGS[command[2]] if command[3] == "train" else [])], **options)


subprocess.run, sys.argv = run_briefly, [demo]
runpy.run_path(demo, run_name="__main__")
