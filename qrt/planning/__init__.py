"""From a graph to an Image: configure, schedule, and assemble. A warm start needs none of it."""
