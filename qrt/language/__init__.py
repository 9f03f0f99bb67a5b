"""Generating text with a language model. `generator` joins the other modules."""
