"""What transformers' own compressed-tensors reader will make of a model that we save.

Usually it takes the `weight` of each quantized `nn.Linear` and `nn.Embedding` away, loads the
packed tensors in its place, and unpacks them all when the whole model is first called. Some
architectures need `weight` sooner, or call the module in a way that its patched `forward` does not
take. With `"dequantize": true` in the config it unpacks as it reads instead, and then needs nothing
of the architecture; but it then takes every layer to have the first one's scheme.
"""

import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from qsubclass.affine import Affine
from qsubclass.formats.base import Layer
from qsubclass.formats.config_groups import FLOAT_INPUTS, is_w8a8
from qsubclass.layouts import Scheme
from qsubclass.models import info, upstream
from qsubclass.runtimes.base import Objection, Runtime, Saved

_STAY_FLOAT = "leave those layers float, or give the whole model one weight-only scheme"
_MAY_SPLIT = (
    "transformers cannot read an architecture whose weights it may split as it loads: use "
    "qsubclass.from_pretrained"
)
_FLOAT_EXPERTS = (
    "transformers takes experts, and any weights that it joins or splits, to be quantized: "
    "quantize every expert, or use format='gptq'"
)
_UNEVEN_EXPERTS = (
    "transformers reads only symmetric, weight-only experts: give them all one such config"
)
_CONVERTED = (
    "transformers splits, joins or reorders some weights as it loads, which it cannot do to "
    "packed ones: leave those float"
)


class Transformers(Runtime):
    name = title = "transformers"
    formats = ("compressed-tensors",)
    float_kinds = ("embedding", "expert")
    types = FLOAT_INPUTS

    def needs_one_grid(self, saved: Saved) -> bool:
        return not saved.model.can_generate() or any(_obstacles(saved.model, saved.layers))

    def to_layer(self, layer: Layer, format: str) -> Iterator[str]:
        header = layer.header
        if header.act_order:
            yield "transformers no longer reads act-order: use act_order=False"
        if header.k % header.scheme.group_size:
            yield "transformers needs input widths that are a multiple of the group size"
        if layer.kind == "conv1d":
            yield "transformers cannot read Conv1D layers in this format: use 'gptq'"

    def to_model(self, saved: Saved) -> Iterator[tuple[str, str]]:
        conversions = upstream.Conversions(saved.model)
        for pattern in conversions.split_weights():  # it fails on the rule itself, used or not
            yield pattern, _MAY_SPLIT
        for name in saved.float_modules:
            if (conversions.rename(f"{name}.weight")[1] or "").rstrip("$").endswith(".weight"):
                yield name, _FLOAT_EXPERTS
        experts = [layer for layer in saved.layers if layer.kind == "expert"]
        for layer in experts:
            scheme = layer.header.scheme
            if not scheme.symmetric or scheme.activations or scheme != experts[0].header.scheme:
                yield layer.name, _UNEVEN_EXPERTS
        for layer in filter(_is_plain, saved.layers):
            if not conversions.only_renames(layer.name, layer.model_name, "weight_scale"):
                yield layer.name, _CONVERTED

    def objections(self, saved: Saved) -> list[Objection]:
        found = super().objections(saved)
        scheme, *others = {layer.header.scheme for layer in saved.layers}
        unpackable = not others and not scheme.activations and upstream.unpacks_while_loading()
        if found and unpackable:
            return found
        cure = {"dequantize": True} if unpackable else {}
        obstacles = list(_obstacles(saved.model, saved.layers))
        if cure and not saved.model.can_generate():
            obstacles.append(
                ("sentence-transformers calls `forward` itself, which unpacks nothing", "")
            )
        return found + [Objection(self.title, name, why, cure=cure) for why, name in obstacles]


def scale_dtype(
    layer: Layer, affine: Affine, dtype: torch.dtype, objections: Sequence[Objection]
) -> torch.dtype:
    """For a model in `dtype`: 16 bits, unless transformers would then compute otherwise.

    It casts scales to the model's dtype, except for weights that it unpacks as it loads. Those it
    multiplies out in the scales' own dtype, and experts then stay in that.
    """
    cures = [one.cure for one in objections if one.runtime == Transformers.title]
    if dtype != torch.float32 or (all(cures) and layer.kind == "expert"):
        return dtype
    if any(cures) and not torch.equal((weight := affine.dequantize()).half().float(), weight):
        return dtype
    return torch.float16


def _keeps_weight(scheme: Scheme) -> bool:
    """Whether the codes are stored under the name `weight`."""
    return is_w8a8(scheme) or (scheme.bits == 8 and scheme.type is not None)


def _is_plain(layer: Layer) -> bool:
    return layer.kind in ("linear", "head", "embedding")


def _obstacles(model: Any, layers: Sequence[Layer]) -> Iterator[tuple[str, str]]:
    """What fails only while the modules are packed, each with a module's name."""
    plain = list(filter(_is_plain, layers))
    ties = info.declared_ties(model)
    for layer in plain:
        if layer.tied and f"{layer.model_name}.weight" in (*ties, *ties.values()):
            yield (
                f"transformers does not read a quantized weight that is tied: {_STAY_FLOAT}",
                layer.model_name,
            )
        forward = model.get_submodule(layer.model_name).forward
        if len(inspect.signature(forward).parameters) > 1:
            yield f"transformers gives a packed layer one argument: {_STAY_FLOAT}", layer.model_name
    if plain and upstream.generates_from_parts(model):
        yield (
            "transformers calls a part of this model in `generate` before unpacking it: give it "
            "one weight-only scheme",
            plain[0].model_name,
        )
    packed = [layer.model_name for layer in plain if not _keeps_weight(layer.header.scheme)]
    for name in _read_by_initializers(model, packed):
        yield f"transformers looks for a packed layer's `weight` as it loads: {_STAY_FLOAT}", name


def _read_by_initializers(model: Any, names: list[str]) -> list[str]:
    """The modules whose `weight` the architecture's `_init_weights` cannot do without.

    transformers calls that on every module after loading. So do we, on a twin without values.
    """
    with torch.device("meta"), upstream.meta_safe_creation():
        twin = upstream.construct(type(model), copy.deepcopy(model.config))
    for tensor in (*twin.parameters(), *twin.buffers()):
        upstream.mark_initialized(tensor)
    found = dict(twin.named_modules(remove_duplicate=False))
    removed: dict[nn.Module, tuple[str, Any]] = {}
    for name in names:
        if hasattr(found.get(name), "weight"):
            removed[found[name]] = name, found[name].weight
            del found[name].weight
    needed = []
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        pending = list(upstream.initializers(twin))
        while pending:
            try:
                pending[-1]()
            except AttributeError as error:
                if isinstance(error.obj, nn.Module) and error.obj in removed:
                    name, error.obj.weight = removed.pop(error.obj)
                    needed.append(name)
                    continue  # it may go on to ask for another
            except (RuntimeError, NotImplementedError):
                pass  # it wants values, which the real model will have
            pending.pop()
    return sorted(needed)
