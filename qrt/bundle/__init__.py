"""A compiled plan as data with no addresses, and what caches, links and runs it."""
