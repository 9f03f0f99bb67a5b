"""Neural-network layers: products, windows, normalization and detection."""
