"""Training, as graphs that the ordinary Executor runs.

| Module | Job |
| --- | --- |
| `trace`, `convolutions` | Graphs written as expressions, with shapes |
| `batching` | A model's operators, rewritten for a batch in fewer kinds of operator |
| `gradients` | The backward pass of each of those kinds |
| `head`, `parameters`, `network` | A new head; what trains and what is frozen; the model to save |
| `losses`, `optimizers`, `step` | The graphs of a step, and their variables |
| `settings`, `inputs`, `learner`, `checkpoint` | A run's options, inputs, state and file |
| `trainer` | `qrt.Trainer` |
| `examples`, `spool`, `fitting`, `curves` | What `qrt train` does: epochs over a data set |
"""
