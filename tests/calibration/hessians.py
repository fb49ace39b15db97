"""Hessians as the pass sees them, and as plain forward hooks do."""

from collections import defaultdict

import torch

from qsubclass import gptq_int4
from qsubclass.calibration.batches import read_batches
from qsubclass.calibration.offload import OffloadBudget
from qsubclass.calibration.scheduler import Pass
from qsubclass.pipeline.plan import make_plan


class Recorder:
    """An observer that keeps every sample, and replaces each matrix W by change(W)."""

    def __init__(self, change):
        self.change = change
        self.open, self.samples, self.shared = defaultdict(list), {}, []

    def observe(self, matrix, samples, as_before):
        self.open[matrix] += [
            s._make(v.clone() if isinstance(v, torch.Tensor) else v for v in s) for s in samples
        ]
        if as_before:
            self.shared.append(matrix[0].name)

    def settle(self, matrix):
        weight, part = matrix
        self.samples[weight.name if weight.parts == 1 else (weight.name, part)] = self.open.pop(
            matrix, []
        )

    def replacement(self, matrix):
        return self.change(matrix[0].matrix(matrix[1]))

    @property
    def hessians(self):
        return {name: gram(s.inputs for s in some) for name, some in self.samples.items() if some}


def record(model, calibration, change=lambda weight: weight, free_bytes=None):
    plan = make_plan(model, gptq_int4(), None)
    recorder, weights = Recorder(change), [target.weight for target in plan.tasks]
    batches = read_batches(calibration)
    Pass(
        model,
        batches,
        weights,
        recorder,
        heads=plan.heads,
        references=True,
        budget=OffloadBudget(free_bytes),
    ).run()
    return recorder


def gram(inputs):
    rows = torch.cat([x.reshape(-1, x.shape[-1]) for x in inputs]).double()
    return rows.T @ rows


@torch.no_grad()
def hooked_inputs(model, calls):
    """Every input of every linear layer, from running each call alone."""
    inputs, handles = defaultdict(list), []
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D":
            keep = inputs[name].append
            handles.append(module.register_forward_pre_hook(lambda _, a, f=keep: f(a[0].clone())))
    for call in calls:
        model(**call) if isinstance(call, dict) else model(call)
    for handle in handles:
        handle.remove()
    return {name: some for name, some in inputs.items() if some}


def hooked(model, calls):
    return {name: gram(some) for name, some in hooked_inputs(model, calls).items()}


def assert_same_hessians(actual, expected, but=("lm_head", "classifier", "proj_out")):
    assert actual.keys() == expected.keys() - set(but)
    for name, hessian in actual.items():
        assert (hessian - expected[name]).norm() <= 1e-4 * expected[name].norm(), name
