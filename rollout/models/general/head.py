"""What a model does to its logits after the product with its head."""

from dataclasses import dataclass

import torch

from rollout.errors import RolloutError
from rollout.models.general.tracing import ModelTracer, agree

SMALL, HUGE = 2.0**-20, 2.0**40


@dataclass(frozen=True)
class Head:
    """The logits are `finish(hidden @ weight.T + bias)`, `hidden` being the module's input."""

    module: str
    width: int
    scale: float = 1.0
    soft_cap: float | None = None

    def finish(self, logits: torch.Tensor) -> torch.Tensor:
        if self.soft_cap:
            return (logits * (self.scale / self.soft_cap)).tanh() * self.soft_cap
        return logits if self.scale == 1 else logits * self.scale


def find_head(tracer: ModelTracer) -> Head:
    model = tracer.model
    module = model.get_output_embeddings()
    if type(module) is not torch.nn.Linear or module.out_features != model.config.vocab_size:
        raise RolloutError("its head is not one linear layer with a row for each token")
    name = next(name for name, candidate in model.named_modules() if candidate is module)
    given = torch.linspace(-100, 100, module.out_features, dtype=torch.float32).repeat(1, 3, 1)
    given[0, 0], given[0, 1] = SMALL, HUGE
    with module.register_forward_hook(lambda *_: given.clone()):
        trace = tracer.run(torch.arange(3), torch.arange(3), noise_scale=1, records_calls=True)
    scale, largest = trace.logits[0, 0, 0].item() / SMALL, trace.logits[0, 1, 0].item()
    soft_cap = largest if largest < scale * HUGE / 2 else None
    head = Head(name, module.in_features, scale, soft_cap)
    if len(trace.calls[name]) != 1 or not agree(trace.logits, head.finish(given), 1e-6):
        raise RolloutError("it does more to its logits than scale and cap them")
    return head
