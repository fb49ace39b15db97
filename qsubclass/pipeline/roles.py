"""What a parameter is for, as far as the modules around it tell before the model has run."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from qsubclass.calibration.weights import Weight
from qsubclass.models.info import output_head
from qsubclass.tensor.modules import is_conv1d

HEAD, ROUTER, EMBEDDING = "output head", "router", "embedding"
HEAD_NAMES = {"lm_head", "head", "classifier", "score", "qa_outputs"}
_MOST_PADDING = 512
_ATTENTION_WEIGHTS = {"in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"}
_EXPERTS = re.compile("expert|moe", re.IGNORECASE)
_TABLES = re.compile(r"(^|_)(pos|embed|token|bias|prompt|table|quer[yi]|latent|slot|memory)")


class Place(NamedTuple):
    """One attribute that holds a parameter."""

    path: str
    module: nn.Module
    attribute: str

    @property
    def name(self) -> str:
        """A layer goes by its module's name, unless the module may hold several."""
        if self.attribute == "weight":
            return self.path or "weight"
        return f"{self.path}.{self.attribute}".lstrip(".")


def as_weight(place: Place, tensor: Tensor) -> Weight | None:
    """The parameter as a linear map, if its module is known to use it as one."""
    module, attribute = place.module, place.attribute
    if isinstance(module, nn.MultiheadAttention) and attribute in _ATTENTION_WEIGHTS:
        return Weight(place.name, tensor, parts=3 if attribute == "in_proj_weight" else 1)
    if attribute == "weight" and tensor.dim() == 2:
        if isinstance(module, nn.Linear):
            return Weight(place.name, tensor)
        if is_conv1d(module):
            return Weight(place.name, tensor, transposed=True)
    if tensor.dim() == 3 and min(tensor.shape[1:]) > 1 and _is_stack_of_experts(place, len(tensor)):
        transposed = getattr(module, "is_transposed", None)
        return Weight(place.name, tensor, parts=len(tensor), transposed=transposed)
    return None


def is_convolution(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.conv._ConvNd)


def _is_stack_of_experts(place: Place, count: int) -> bool:
    """Whether a 3-D parameter is a mixture's matrices, and not a table that lies beside them."""
    module = place.module
    if is_convolution(module) or _TABLES.search(place.attribute):
        return False
    if _EXPERTS.search(place.attribute):
        return True
    # Where the experts are modules of their own, this is none of them.
    if any(re.fullmatch(r"((routed|local)_)?experts", name) for name in module._modules):
        return False
    single = count == 1 and getattr(module, "num_experts", None) != 1
    return not single and _is_mixture(place.name, module)


def _is_mixture(name: str, module: nn.Module) -> bool:
    names = [*name.split(".")[-2:], type(module).__name__, *module._modules, *module._parameters]
    return hasattr(module, "num_experts") or any(map(_EXPERTS.search, names))


def _scorers_of_tokens(model: nn.Module) -> Iterator[nn.Module]:
    """The linears that give one output for each row of an embedding, to no other linear.

    A block's layer may match by chance, so it must come last, or lie beside that embedding.
    """
    linears = {path: m for path, m in model.named_modules() if isinstance(m, nn.Linear)}
    tables = {path: m for path, m in model.named_modules() if isinstance(m, nn.Embedding)}
    widths = {linear.in_features for linear in linears.values()}
    for path, linear in linears.items() if len(linears) > 1 else ():
        parent, n = path[: path.rfind(".") + 1], linear.out_features
        for place, table in () if n in widths else tables.items():
            rows = table.num_embeddings  # either may be padded for speed
            matches = abs(n - rows) <= min(_MOST_PADDING, rows // 64)
            if matches and (path == next(reversed(linears)) or place.startswith(parent)):
                yield linear


class Roles:
    """Finds the layers that stay float unless they are named."""

    def __init__(self, model: nn.Module) -> None:
        self._parents = {child: parent for parent in model.modules() for child in parent.children()}
        self._heads: set[nn.Module | None] = set()
        for path, module in model.named_modules():
            if path.rpartition(".")[2] in HEAD_NAMES:  # a head of several layers ends in its last
                linears = [inner for inner in module.modules() if isinstance(inner, nn.Linear)]
                self._heads.update(linears[-1:])
            self._heads.add(output_head(module))
        self._heads.update(_scorers_of_tokens(model))

    def of(self, place: Place) -> str | None:
        module, last = place.module, place.path.rpartition(".")[2]
        if isinstance(module, nn.Embedding):
            return EMBEDDING
        if getattr(module, place.attribute).dim() != 2:
            return None
        if any(part.startswith("lora_") for part in place.path.split(".")):
            return "adapter"
        gate = last.endswith("gate") and _is_mixture("", self._parents.get(module, module))
        if gate or "router" in f"{place.path} {type(module).__name__}".lower():
            return ROUTER
        return HEAD if module in self._heads or last in HEAD_NAMES else None
