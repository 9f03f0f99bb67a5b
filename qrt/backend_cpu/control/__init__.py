"""Operators that call other graphs, and the resources that graphs share."""
