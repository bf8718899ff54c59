"""Write a tokenizer as a model folder, and as programs that run with torch alone."""

from ._background import BackgroundExporter
from ._export import export

__all__ = ["BackgroundExporter", "export"]
