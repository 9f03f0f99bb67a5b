"""Kernels of neural-network layers: products, windows, normalization and detection."""
