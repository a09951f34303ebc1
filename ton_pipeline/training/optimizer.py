"""AdamW for bfloat16 weights."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class KahanAdamW(torch.optim.Optimizer):
    """AdamW with Kahan summation: what rounding takes from a weight's update is added to its next one.

    bfloat16 has 8 bits of precision, so a weight of 0.02 ignores any update below 6e-5, and full tuning makes updates
    of 1e-6. With the error carried they add up as they would in float32. The moments are float32: in bfloat16 the
    second would never decay, as 0.999 rounds to 1.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad.float(), self.state[weight], group)

    def _update(self, weight: Tensor, gradient: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
        if not state:
            state.update(step=torch.zeros(()), error=torch.zeros_like(weight))
            state.update(exp_avg=torch.zeros_like(gradient), exp_avg_sq=torch.zeros_like(gradient))
        (beta1, beta2), step = group["betas"], state["step"].add_(1).item()
        state["exp_avg"].lerp_(gradient, 1 - beta1)
        state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        spread = state["exp_avg_sq"].div(1 - beta2**step).sqrt_().add_(group["eps"])
        exact = weight.float().add(state["error"]).mul_(1 - group["lr"] * group["weight_decay"])
        exact.addcdiv_(state["exp_avg"], spread, value=-group["lr"] / (1 - beta1**step))
        weight.copy_(exact)
        state["error"].copy_(exact.sub_(weight))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would cast the moments to the weights' type."""
        super().load_state_dict(state_dict | {"state": {}})
        weights = [weight for group in self.param_groups for weight in group["params"]]
        for number, saved in state_dict["state"].items():
            weight = weights[number]
            moments = {name: saved[name].to(weight.device) for name in ("exp_avg", "exp_avg_sq")}
            error = saved.get("error", torch.zeros_like(weight))  # a checkpoint of plain AdamW has none
            self.state[weight] = {"step": saved["step"].cpu(), "error": error.to(weight.device), **moments}
