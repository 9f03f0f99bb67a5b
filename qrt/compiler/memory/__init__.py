"""A plan as data: buffers, views, steps and their memory. It is below both back ends."""
