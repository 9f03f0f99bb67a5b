"""The names that `register_operator` has taken. A warm start imports nothing else here."""

from qrt.graph import Model

user_operators: set[str] = set()


def uses_user_operators(model: Model) -> bool:
    """If so, no stored plan can be trusted: a user's function can change while its name stays."""
    operators = (operator for graph in model.graphs for operator in graph.operators)
    return bool(user_operators) and any(x.name in user_operators for x in operators)
