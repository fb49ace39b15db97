"""What our `quantization_config` is, in transformers and in diffusers."""

from typing import Any

from qsubclass.formats import native
from qsubclass.pipeline.plan import Filter


class Arguments:
    """Those of `quantize_`. None is saved: the weights' file says how each is quantized."""

    _method: Any = str
    """The type that the library expects of `quant_method`"""

    def __init__(
        self,
        config: Any = None,
        filter_fn: Filter | None = None,
        *,
        calibration: Any = None,
        quant_method: str = native.KEY,
    ) -> None:
        self.quant_method = self._method(quant_method)
        self.config, self.filter_fn, self.calibration = config, filter_fn, calibration

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": native.KEY}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Arguments":
        return self  # configs are copied often, and `calibration` may be a generator
