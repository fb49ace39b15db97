"""A transformers model as one GGUF file, and back.

`architectures` has the names and sizes, `rope` the rotary scalings and `vocabulary` the tokenizer,
each in both directions. `sink` and `source` put them together.
"""

from qsubclass.diagnostics import require

require("gguf", "gguf")
