"""Passes over the steps of a plan."""
