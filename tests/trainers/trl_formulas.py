"""Our losses against GRPOTrainer's, on the same tensors."""

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl.kernels import ChunkedLogProbFunction

from rollout import SamplingParams
from rollout.training.head import Head
from tests.training.formulas import Padded, algorithm
from tests.training.plain_filters import kept_by

SEQUENCE = {"importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4}
BONUSES = {"beta": 0.1, "entropy_coef": 0.2, "use_bias_correction_kl": False}


@pytest.mark.parametrize(
    ("ours", "changes", "theirs"),
    [
        ("grpo", {"average": "samples"}, {"loss_type": "grpo"}),
        ("grpo", {"kl_coef": 0.1, "entropy_coef": 0.2}, {"loss_type": "dapo", **BONUSES}),
        ("dapo", {}, {"loss_type": "dapo", "epsilon_high": 0.28}),
        ("dr_grpo", {}, {"loss_type": "dr_grpo"}),
        ("gspo", {}, {"loss_type": "grpo", **SEQUENCE}),
        ("cispo", {"clip_high": 0.3}, {"loss_type": "cispo", "epsilon_high": 1.3}),
        ("sapo", {}, {"loss_type": "sapo"}),
    ],
)
def test_a_loss_equals_trls(tiny, tmp_path, ours, changes, theirs):
    batch, config = Padded(), algorithm(ours, **changes)
    arguments = GRPOConfig(
        tmp_path, max_completion_length=10, use_cpu=True, bf16=False, report_to=[], **theirs
    )
    trainer = GRPOTrainer(
        str(tiny(tokenizer=True)),
        lambda completions, **_: [0.0] * len(completions),
        arguments,
        Dataset.from_dict({"prompt": ["a"] * 8}),
    )
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (batch.logprobs, batch.entropies, None)
    inputs = dict.fromkeys(
        ["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], batch.mask.long()
    )
    inputs |= {
        "advantages": batch.advantages(config),
        "old_per_token_logps": batch.old,
        "ref_per_token_logps": batch.reference,
        "num_items_in_batch": batch.mask.sum(),
    }
    found, expected = batch.our_loss(config), trainer._compute_loss(trainer.model.eval(), inputs)
    torch.testing.assert_close((found, batch.slopes(found)), (expected, batch.slopes(expected)))


@pytest.mark.parametrize("filters", [{"top_k": 5}, {"top_p": 0.8}, {"top_k": 9, "top_p": 0.9, "min_p": 0.1}])
def test_filtered_logprobs_and_their_gradient_equal_trls_with_its_sampling_mask(filters):
    torch.manual_seed(0)
    linear, hidden = torch.nn.Linear(16, 300), (4 * torch.randn(40, 16)).requires_grad_()
    params, upstream = SamplingParams(temperature=0.7, **filters), [*torch.randn(2, 40)]
    is_kept = kept_by(params, linear(hidden) / 0.7)
    targets = is_kept.float().multinomial(1)[:, 0]
    support = torch.arange(300).where(is_kept, -1)
    inputs = hidden, linear.weight, linear.bias
    theirs = ChunkedLogProbFunction.apply(*inputs, targets, 0.7, 128, None, 1.0, ("entropy",), support)[:2]
    ours = Head(linear, 0.7, filters=params.filters)(hidden, targets)[:2]
    found, expected = ((*each, *torch.autograd.grad(each, inputs, upstream)) for each in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
