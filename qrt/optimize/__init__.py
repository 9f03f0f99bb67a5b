"""Quantizing and training: from one model to another."""
