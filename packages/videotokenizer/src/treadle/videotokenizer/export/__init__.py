"""Writing a tokenizer as a model folder, a folder for diffusers, and as programs that run with torch alone.

exporting.py   `export`: checks the options, and writes the folder whole or not at all.
programs.py    traces the programs, and compares each with the eager model.
background.py  `BackgroundExporter`: exports in another process while training goes on.
"""

from treadle.videotokenizer.export.background import BackgroundExporter
from treadle.videotokenizer.export.exporting import export

__all__ = ["BackgroundExporter", "export"]
