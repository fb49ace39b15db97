"""The only step that changes the model: all of it, or none."""

import torch
from torch import Tensor, nn

from qsubclass.pipeline.plan import Plan
from qsubclass.tensor.dtensor import check_not_fsdp
from qsubclass.tensor.modules import restored_on_error


def check_installable(model: nn.Module, plan: Plan) -> None:
    """Raise if the model would not use the weights that `install` puts in."""
    check_not_fsdp(model, (place.module for task in plan.tasks for place in task.places))


def install(model: nn.Module, plan: Plan, tensors: list[Tensor]) -> int:
    """Put in each task's tensor, and let torchao do its share. Returns the bytes left float."""
    check_installable(model, plan)
    replaced = {id(getattr(place.module, place.attribute)) for place, _ in plan.for_torchao}
    replaced |= {id(task.weight.tensor) for task in plan.tasks}
    floats = [p for p in model.parameters() if type(p) is nn.Parameter and id(p) not in replaced]
    with torch.inference_mode(False), restored_on_error(model):
        for task, tensor in zip(plan.tasks, tensors, strict=True):
            parameter = nn.Parameter(tensor, requires_grad=False)
            for place in task.places:
                setattr(place.module, place.attribute, parameter)
        for config in {id(config): config for _, config in plan.for_torchao}.values():
            from torchao.quantization import quantize_

            chosen = {place.module for place, its in plan.for_torchao if its is config}
            quantize_(model, config, lambda module, _: module in chosen)  # noqa: B023
    return sum(parameter.nbytes for parameter in floats)
