"""From a file's bytes to a checked Model, and back. The only code that knows flatbuffers."""

from qrt.format.files import Source, file_of
from qrt.format.model import load

__all__ = ["Source", "file_of", "load"]
