"""Prints the file of each package as this process imports it, and then as a child process does."""

import subprocess
import sys

CODE = """
from treadle import callbacks, checkpointing, flowaudio, trainloop, videotokenizer
for package in (callbacks, checkpointing, flowaudio, trainloop, videotokenizer):
    print(package.__file__)
"""
exec(CODE)
print(subprocess.run([sys.executable, "-c", CODE], capture_output=True, text=True, check=True).stdout, end="")
