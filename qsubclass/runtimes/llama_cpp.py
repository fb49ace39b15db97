"""llama.cpp. The architectures that it shares with us are in `checkpoints/gguf/`."""

from typing import Any

from qsubclass.formats.base import Layer
from qsubclass.runtimes.base import Grid, Objection, Runtime, Saved


class LlamaCpp(Runtime):
    name, title = "gguf", "llama.cpp"
    formats = owns = ("gguf",)
    float_kinds = ()

    def grids(self, layer: Layer, format: str) -> list[Grid]:
        # No Q5_0: on a CPU, llama.cpp decodes it at half Q4_0's speed, and slower than Q8_0.
        grids = Grid(2, 256), Grid(3, 256), Grid(4, 32), Grid(6, 256), Grid(8, 32)
        return [grid for grid in grids if layer.header.k % grid.group_size == 0]

    def objections(self, saved: Saved) -> list[Objection]:
        config, found = saved.model.config, []
        if (window := context_length(config)) < config.max_position_embeddings:
            found.append(
                "llama.cpp has no sliding window for this model, so the file's context length is "
                f"the window's, {window:,} tokens; past that, its results differ"
            )
        if config.rope_parameters.get("rope_type") == "longrope":
            found.append(
                "llama.cpp chooses between longrope's factors by the size of its context, and "
                "transformers by the length of the text"
            )
        return [Objection(self.title, "", message, fatal=False) for message in found]


def context_length(config: Any) -> int:
    """llama.cpp has no sliding window for these, so it agrees only while the window is not full."""
    if config.max_position_embeddings < 1:
        raise ValueError("format 'gguf' needs a context length: set max_position_embeddings")
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None) if slides else None
    if config.model_type == "llama" or not window:  # Llama's attention never reads the field
        return config.max_position_embeddings
    return min(window, config.max_position_embeddings)
