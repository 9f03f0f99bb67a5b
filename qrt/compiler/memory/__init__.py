"""Buffers and views of them, and which buffers may share their bytes."""
