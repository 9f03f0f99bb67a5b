"""Elementwise operators, conversions, and the arithmetic of products."""
