"""Making what a model needs where it is deployed, with no compiler there."""
