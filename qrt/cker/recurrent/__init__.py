"""Recurrent cells, and the sequences that run them."""
