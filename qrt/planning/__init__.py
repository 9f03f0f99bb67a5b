"""From a graph and its input shapes to configured Layers. A warm start needs none of it."""
