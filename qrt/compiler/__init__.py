"""From configured Layers to a Bundle for some Target. `pipeline.compile` is the way in."""
