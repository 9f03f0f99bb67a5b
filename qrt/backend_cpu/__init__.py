"""One module per operator family: checks, shape rules, and tensors to Params."""
