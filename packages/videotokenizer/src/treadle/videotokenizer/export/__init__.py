"""Write a tokenizer as a model folder, and as programs that run with torch alone."""

from treadle.videotokenizer.export.background import BackgroundExporter
from treadle.videotokenizer.export.exporting import export

__all__ = ["BackgroundExporter", "export"]
