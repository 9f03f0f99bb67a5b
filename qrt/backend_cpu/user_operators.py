"""The names that `register_operator` has taken. A warm start imports nothing else here."""

user_operators: set[str] = set()
