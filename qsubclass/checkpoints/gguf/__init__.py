"""A transformers model as one GGUF file, and back.

`families` has a row for each architecture. `architectures` has the sizes, `tensors` the tensors'
names and orders, `rope` the rotary scalings, `hadamard` the rotations and `vocabulary` the
tokenizer, each in both directions. `sink` and `source` put them together.
"""

from qsubclass.diagnostics import require

require("gguf", "gguf")
