"""Passes that rewrite a graph before it is configured.

Tensors keep their numbers, and new ones go at the end. An operator that a pass leaves alone stays
the same object. One that it makes comes from `origins.standing_for`, so that errors and profiles
speak of the file.
"""
