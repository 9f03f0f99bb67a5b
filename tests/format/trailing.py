"""Small files in the form that the writer gives only to those of 2 GB."""

from unittest import mock

from qrt.format import load, writer


def with_trailing_buffers(source):
    with mock.patch.object(writer, "MAX_INLINE_BYTES", 0):
        return writer.write_model(load(source))
