"""What the commands do, as functions that return data. Their `--json` is the public form."""
