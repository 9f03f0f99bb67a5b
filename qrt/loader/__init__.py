"""From a file's bytes to a checked Model. The only code that knows flatbuffers."""

from qrt.loader.files import Source
from qrt.loader.model import load

__all__ = ["Source", "load"]
