"""From a file's bytes to a checked Model, and back. The only code that knows flatbuffers."""

from qrt.format.files import Source
from qrt.format.model import load

__all__ = ["Source", "load"]
