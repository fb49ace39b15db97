"""How far a language model is from its text, and from a reference model."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import tqdm


@torch.no_grad()
def evaluate(
    model: nn.Module, windows: Sequence[Tensor], reference: nn.Module | None = None
) -> dict[str, float]:
    """Perplexity on [1, T] windows of tokens; with `reference`, mean KL(reference ‖ model) too."""
    predicted = sum(window.shape[1] - 1 for window in windows)
    if not predicted:
        raise ValueError("perplexity needs a window of at least two tokens")
    loss = reference_loss = kl = 0.0
    for window in tqdm(windows, "evaluating", unit="window", leave=False, disable=None):
        ours = _log_probabilities(model, window, "the model")
        targets = window[0, 1:].to(ours.device)
        loss += F.nll_loss(ours[:-1], targets, reduction="sum").item()
        if reference is not None:
            theirs = _log_probabilities(reference, window, "the reference").to(ours.device)
            if theirs.shape != ours.shape:
                raise ValueError(
                    f"the model has {ours.shape[1]} tokens in its vocabulary and the reference "
                    f"{theirs.shape[1]}, so their outputs cannot be compared"
                )
            reference_loss += F.nll_loss(theirs[:-1], targets, reduction="sum").item()
            kl += F.kl_div(ours, theirs, reduction="sum", log_target=True).item()
            # Zero but for the rounding of log-probabilities, whose effect on a small KL it cancels.
            kl += ours.exp_().sub_(theirs.exp_()).sum().item()
    tokens = predicted + len(windows)
    result = {"tokens": tokens, "perplexity": _exp(loss / predicted)}
    if reference is not None:
        result |= {"reference_perplexity": _exp(reference_loss / predicted), "kl": kl / tokens}
    return result


def _exp(loss: float) -> float:
    """Infinite where `math.exp` would raise."""
    return torch.tensor(loss, dtype=torch.float64, device="cpu").exp().item()


def _log_probabilities(model: nn.Module, window: Tensor, what: str) -> Tensor:
    device = next(model.parameters()).device
    result = model(window.to(device), use_cache=False).logits[0].float().log_softmax(-1)
    if result.isnan().any():
        raise ValueError(f"{what} gives NaN: a weight is damaged, or an activation overflows")
    return result
