"""A config to and from a file's keys."""

from typing import Any

from qsubclass.checkpoints.gguf import rope
from qsubclass.checkpoints.gguf.families import FAMILIES, FFN, KV_HEADS, Family, Unlike
from qsubclass.checkpoints.gguf.tensors import EMBEDDING, HEAD, head_dim
from qsubclass.formats.gguf.reading import GgufFile
from qsubclass.formats.gguf.writing import ARCHITECTURE
from qsubclass.runtimes.llama_cpp import context_length
from qsubclass.storage.reading import CheckpointError

_SIZES = {"hidden_size": "embedding_length", "num_attention_heads": "attention.head_count"}
_EPSILON, _CAUSAL = "attention.layer_norm_rms_epsilon", "attention.causal"
_HEAD_DIMS, _ROTATED = ("attention.key_length", "attention.value_length"), "rope.dimension_count"
_WAY_OUT = "use format='compressed-tensors'"


def family_of(model: Any) -> Family:
    """Of the model, or of its text model. Raises unless llama.cpp computes what that does."""
    config = model.config.get_text_config()
    found, classes = FAMILIES.get(config.model_type), [cls.__name__ for cls in type(model).__mro__]
    is_multimodal = config is not model.config and not model.config.is_encoder_decoder
    if found is None or not (
        found.model_class in classes or (is_multimodal and model.can_generate())
    ):
        known = ", ".join(one.model_class for one in FAMILIES.values())
        raise ValueError(
            f"format 'gguf' takes {known}, but not {type(model).__name__} "
            f"({config.model_type!r}): {_WAY_OUT}"
        )
    fixed = dict(found.fixed)
    if not found.any_head_dim:
        fixed["head_dim"] = config.hidden_size // config.num_attention_heads
    for field, value in fixed.items():
        if getattr(config, field, value) != value:
            raise ValueError(
                f"llama.cpp runs {found.name} only with {field}={value!r}, but this model has "
                f"{getattr(config, field)!r}: {_WAY_OUT}"
            )
    return found


def to_metadata(config: Any) -> dict[str, Any]:
    """The keys without the architecture's prefix, and without those of `rope.to_file`."""
    family, last = FAMILIES[config.model_type], config.num_hidden_layers - 1
    try:
        own = family.write(config)
    except Unlike as error:
        raise ValueError(f"llama.cpp runs {family.name} only with {error}: {_WAY_OUT}") from None
    layer = config.per_layer_config[last] if isinstance(own.get(FFN), list) else config
    return {
        **{key: getattr(config, field) for field, key in {**_SIZES, **family.sizes}.items()},
        **dict.fromkeys(_HEAD_DIMS, head_dim(layer)),
        "block_count": last + 1,
        FFN: getattr(config, "intermediate_size", 0),
        _ROTATED: rope.rotated_width(config),
        KV_HEADS: layer.num_key_value_heads,
        _EPSILON: float(getattr(config, "rms_norm_eps", None) or config.norm_eps),
        "context_length": context_length(config),
        "vocab_size": config.vocab_size,
        **({} if getattr(config, "is_causal", True) else {_CAUSAL: False}),
        **own,
    }


class _Keys:
    """A file's keys for its architecture. A size is checked before anything is made that large."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.name = file, file.get(ARCHITECTURE, str)
        self._longest = max(max(shape) for shape in file.shapes.values())
        # The last blocks may predict further tokens, which the model does not do.
        self.layers = self.size("block_count") - self.get("nextn_predict_layers", int, 0)
        self._checked("block_count", self.layers)

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        return self.file.get(f"{self.name}.{key}", kind, default)

    def is_array(self, key: str) -> bool:
        return self.file.is_array(f"{self.name}.{key}")

    def has_tensor(self, key: str) -> bool:
        return key in self.file.entries

    def size(self, key: str, default: int | None = None) -> int:
        return self._checked(key, self.get(key, int, default))

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        if not self.is_array(key):
            return [self.size(key, default)] * self.layers
        values = self.get(key, list)
        if len(values) < self.layers or not isinstance(values[0], int):
            raise CheckpointError(
                f"{self.file.path}: {self.name}.{key} needs a number for each block"
            )
        return [value and self._checked(key, value) for value in values[: self.layers]]

    def _checked(self, key: str, value: int) -> int:
        limits = {"block_count": len(self.file.entries) // 5, "context_length": 2**32}
        if not 0 < value <= limits.get(key, self._longest):
            raise CheckpointError(
                f"{self.file.path}: {self.name}.{key}={value:,} does not fit its tensors"
            )
        return value


def from_metadata(file: GgufFile, model_type: object = None) -> dict[str, Any]:
    """The fields of a config.json. `model_type` chooses among a name's several."""
    name = file.get(ARCHITECTURE, str)
    types = [key for key, one in FAMILIES.items() if one.name == name]
    if not types or (name == "llama" and file.get("llama.expert_count", int, 0)):
        known = ", ".join(dict.fromkeys(one.name for one in FAMILIES.values()))
        raise CheckpointError(
            f"{file.path}: the architecture {name!r:.60}{' with experts' * bool(types)} is not "
            f"supported; this library reads {known}"
        )
    model_type = next((one for one in types if one == model_type), types[0])
    family, vocab_size, keys = FAMILIES[model_type], file.entry(EMBEDDING).shape[0], _Keys(file)
    values = {field: keys.size(key) for field, key in {**_SIZES, **family.sizes}.items()}
    heads = values["num_attention_heads"]
    width = keys.size(_HEAD_DIMS[0], values["hidden_size"] // heads)
    rotated, kv_heads = keys.size(_ROTATED, width), max(keys.by_layer(KV_HEADS, heads))
    fits = rotated <= width if family.partial_rope else rotated == width
    if rotated % 2 or not fits or keys.size(_HEAD_DIMS[1], width) != width:
        raise CheckpointError(
            f"{file.path}: {', '.join((*_HEAD_DIMS, _ROTATED))} must be one even number"
        )
    experts = keys.get("expert_count", int, 0)
    if not kv_heads or heads % kv_heads or keys.get("expert_used_count", int, 0) > experts:
        raise CheckpointError(f"{file.path}: its counts of heads or of experts do not agree")

    context = keys.size("context_length")
    parameters = rope.from_file(file, family, width, rotated, context)
    epsilon = float(f"{keys.get(_EPSILON, float):.7g}")  # float32's digits
    fields: dict[str, Any] = {
        **values,
        **family.fixed,
        "model_type": model_type,
        "architectures": [family.model_class],
        "num_hidden_layers": keys.layers,
        "head_dim": width,
        "num_key_value_heads": kv_heads,
        "norm_eps" if name == "lfm2" else "rms_norm_eps": epsilon,
        "max_position_embeddings": context,
        "vocab_size": vocab_size,
        "tie_word_embeddings": HEAD not in file.entries,
    }
    if not experts:
        fields["intermediate_size"] = max(keys.by_layer(FFN))
    if not keys.get(_CAUSAL, bool, True):
        fields["is_causal"] = False
    if model_type == "llama":
        biases = [key for key in file.entries if key.endswith(".bias")]
        fields["attention_bias"] = any(".attn_" in key for key in biases)
        fields["mlp_bias"] = any(".ffn_" in key for key in biases)
    if name == "gemma4":
        fields["vocab_size_per_layer_input"] = vocab_size
    if name == "phi3":  # its config has this twice
        original = "original_max_position_embeddings"
        fields[original] = parameters.get(original, context)
    try:
        fields |= family.read(keys)
    except Unlike as error:
        raise CheckpointError(f"{file.path}: this library reads {name} only with {error}") from None
    by_kind = fields.get("rope_parameters")
    return fields | {
        "rope_parameters": by_kind | {"full_attention": parameters} if by_kind else parameters
    }
