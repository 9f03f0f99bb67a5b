"""Training, as graphs that the ordinary Executor runs.

| Module | Job |
| --- | --- |
| `trace`, `convolutions` | Graphs written as expressions, with shapes |
| `batching` | A model's operators, rewritten for a batch in fewer kinds of operator |
| `gradients` | The backward pass of each of those kinds |
| `probe`, `head`, `parameters` | A model's true shapes; a new head; what trains |
| `network`, `signatures` | The frozen trunk and the part that trains; the model to save |
| `losses`, `optimizers`, `step` | The graphs of a step, and their variables |
| `settings`, `inputs`, `learner`, `checkpoint` | A run's options, inputs, state and file |
| `anatomy`, `migration` | A checkpoint's record of what trains; those of version 1 |
| `trainer` | `qrt.Trainer` |
| `classes`, `preprocessing`, `examples` | How `qrt train` reads and splits a data set |
| `augmenting`, `standardizing` | Other views of its pictures; like sizes for a table's features |
| `objective`, `fitting`, `curves` | Its balance and its score; its epochs; their plot |
"""
