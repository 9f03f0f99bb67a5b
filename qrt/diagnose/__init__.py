"""Compare, bench, profile and inspect, as functions that return data."""
