"""Running a share of a test's cases, where all of them would take too long."""


def keep_shares(config, items, groups, shares):
    """Each group is (cases, place). It keeps the share at that place, and at least one case."""
    left_out = set()
    for cases, place in groups:
        turns = min(len(cases), shares)
        # Each round starts one later, or a share might always get the same value of a parameter.
        takers = ((n + n // turns) % turns for n in range(len(cases)))
        left_out.update(x for x, taker in zip(cases, takers) if taker != place % turns)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
