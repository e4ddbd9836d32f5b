"""What the tests of the three trainers share. Each trainer also loads this file as a plug-in."""

import inspect
import os

SYSTEM_PROMPT = "A preamble long enough to fill several pages of the prefix cache."
QUESTIONS = [f"Question {number}?" for number in range(16)]
OFFLINE = {"WANDB_MODE": "disabled", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}


def messages(question):
    return [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": question}]


def letter_share(text):
    """A reward that differs between the samples of a random model, so every step has a gradient."""
    return sum(each.isascii() and each.isalpha() for each in text) / 16


def compute_score(solution_str, **_):
    return letter_share(solution_str)


def model_folder(tiny, architecture="qwen3"):
    # Without padding rows in the vocabulary, which these trainers count and the sampler does not.
    # Without a token of many letters, which a model that is paid for letters would soon draw alone.
    return tiny(architecture, tokenizer=True, answers=False, vocab_size=258)


def frozen_at_first_sync():
    """Turns the sync off: from the second on, the engine is sent the first one's weights again."""
    first = {}
    return lambda tensors: [(name, first.setdefault(name, each.detach().clone())) for name, each in tensors]


def reporting_syncs(report):
    """To replace `SentChecksums.result`. For each sync, `report` gets "adapter" if it carried only that."""
    from rollout.weights.layout import SentChecksums  # a reward's process needs no torch

    result = SentChecksums.result

    def result_and_report(checksums):
        sent = result(checksums)
        report("adapter" if all(".adapter_" in name for name in sent) else "weights")
        return sent

    return result_and_report


def appending_to(folder):
    """Each process has a file of its own."""

    def append(word):
        with open(f"{folder}/syncs-{os.getpid()}.txt", "a") as file:
            print(word, file=file)

    return append


def syncs_by_process(folder):
    return [path.read_text().split() for path in folder.glob("syncs-*.txt")]


def base_once(syncs):
    return ["weights"] + ["adapter"] * (syncs - 1)


def environment(**variables):
    return os.environ | OFFLINE | variables


def frozen_weights(model):
    return {
        name: weight.detach().clone() for name, weight in model.named_parameters() if not weight.requires_grad
    }


def has_nested_adapters(model):
    """As peft makes on fused experts, with one for each of their two tensors."""
    return any(
        name.endswith("experts.base_layer.base_layer.down_proj") for name, _ in model.named_parameters()
    )


def parameters_of(function):
    return list(inspect.signature(function).parameters)
