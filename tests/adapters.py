"""Random adapters that peft has made and saved, with peft as the reference for them."""

import json

import torch
from peft import LoraConfig, get_peft_model

from rollout.training.delta_rule import fla_hidden
from tests.models import load_reference


def save_adapter(base, folder, *, seed=0, spread=0.05, **settings):
    """On every linear layer and all experts, unless `settings` say otherwise. Returns peft's model."""
    with fla_hidden():
        model = load_reference(base)
    experts = [name for name, each in model.named_parameters() if ".experts." in name and each.ndim == 3]
    linear = [
        name
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D") and module is not model.get_output_embeddings()
    ]
    targets = {"target_modules": "|".join(linear), "target_parameters": experts or None}
    config = LoraConfig(**{"r": 4, "lora_alpha": 12, "task_type": "CAUSAL_LM"} | targets | settings)
    torch.manual_seed(seed)
    model = get_peft_model(model, config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".lora_" in name:  # rounded, so that every dtype loads the same values
                parameter.copy_(parameter.normal_(0, spread).bfloat16())
    model.save_pretrained(folder)
    return model


def edit_settings(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def factors_of(model):
    return {name: parameter for name, parameter in model.named_parameters() if ".lora_" in name}
