"""llama.cpp. The architectures that it shares with us are in `checkpoints/gguf/`."""

from collections.abc import Iterator
from typing import Any

from qsubclass.formats.base import Layer
from qsubclass.formats.gguf.blocks import Gguf
from qsubclass.runtimes.base import Grid, Objection, Runtime, Saved

_WINDOWS_AGREE = ("llama", "gemma3_text", "gemma4_text", "gpt_oss")  # Llama never reads the field


class LlamaCpp(Runtime):
    name, title = "gguf", "llama.cpp"
    formats = owns = ("gguf",)
    float_kinds = ()
    types, rotates = Gguf.types, True

    def grids(self, layer: Layer, format: str) -> list[Grid]:
        # No Q5_0: on a CPU, llama.cpp decodes it at half Q4_0's speed, and slower than Q8_0.
        types = ["iq4_nl"]
        # The file orders a delta net's heads otherwise, which would cut through blocks of 256.
        if layer.header.k % 256 == 0 and not layer.name.endswith("linear_attn.out_proj"):
            types = ["q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k"]
        return [*map(Grid.of, types), Grid(8, 32)]

    def to_layer(self, layer: Layer, format: str) -> Iterator[str]:
        if layer.header.scheme.rotation and layer.name.endswith(("in_proj_a", "in_proj_b")):
            yield "llama.cpp does not rotate this layer's inputs: give it rotate=False"

    def objections(self, saved: Saved) -> list[Objection]:
        config, found = saved.model.config.get_text_config(), []
        if any(layer.header.scheme.rotation for layer in saved.layers):
            found.append(
                "a llama.cpp that does not know the `prism.hadamard` keys ignores the rotation, "
                "and gives wrong results: use a recent one"
            )
        if config is not saved.model.config:
            found.append("the file holds only the text model")
        if config.rope_parameters.get("rope_type") == "longrope":
            found.append(
                "llama.cpp chooses between longrope's factors by the size of its context, and not "
                f"by the text's. So the file's context length is {context_length(config):,} "
                "tokens: ask for more only for longer texts"
            )
        elif (window := context_length(config)) < config.max_position_embeddings:
            found.append(
                "llama.cpp has no sliding window for this model, so the file's context length is "
                f"the window's, {window:,} tokens; past that, its results differ"
            )
        return [Objection(self.title, "", message, fatal=False) for message in found]


def context_length(config: Any) -> int:
    """The longest context for which llama.cpp agrees with the model on every text that fits."""
    limits = [config.max_position_embeddings]
    if limits[0] < 1:
        raise ValueError("format 'gguf' needs a context length: set max_position_embeddings")
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if slides and config.model_type not in _WINDOWS_AGREE:
        limits.append(getattr(config, "sliding_window", None))
    if config.rope_parameters.get("rope_type") == "longrope":
        limits.append(config.rope_parameters["original_max_position_embeddings"])
    return min(filter(None, limits))
