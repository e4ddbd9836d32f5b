"""A tiny model that has learned a few replies by heart, so that real sampling follows a script."""

import itertools

import torch

from rollout import Group
from rollout.episodes.episode import OBSERVED
from tests.models import TOKENIZER_SIZE, byte_tokenizer, load_reference, save_tiny_model

TEMPLATE = (
    "{% if tools %}<tool_call>{{ tools[0].function.name }}\n\n{% endif %}"
    "{% for each in messages %}<s>{{ each.role }}:{{ each.content }}"
    "</s>|{% endfor %}<s>assistant:"
)
TWELVE = TOKENIZER_SIZE  # the tokenizer's one token for "12", which the model writes as two
PROMPT = "<tool_call>calculator\n\n<s>user:sum</s>|<s>assistant:"
CALL = '<think>hm</think>So.<tool_call>{"name":"calculator","arguments":{"expression":"12*3"}}</tool_call>'
OBSERVATION = "|<s>tool:36</s>|<s>assistant:"
ANSWER = "#### 36"
GREETING = "<think>é?</think>\nHi, 世界. Bye"


def ids_of(text):
    return byte_tokenizer().encode(text, add_special_tokens=False)


def save_scripted_model(folder):
    save_tiny_model(folder, "qwen3", max_position_embeddings=1024)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["12"])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)

    scripts = [
        ids_of(f"{PROMPT}{CALL}</s>{OBSERVATION}{ANSWER}</s>"),
        ids_of(f"<s>user:hi</s>|<s>assistant:{GREETING}</s>"),
    ]
    model = load_reference(folder)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(300):
        loss = sum(model(ids, labels=ids).loss for ids in (torch.tensor([each]) for each in scripts))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if loss < 0.03:
            break
    model.save_pretrained(folder)
    return folder


class Reciting:
    """In place of engines: `reply(group, sample)` gives each turn at once."""

    def __init__(self, reply):
        self.reply, self.ended, self.ids = reply, {}, itertools.count()

    def submit(self, prompt, params, *, first_sample, begun, affinity):
        self.ended[request_id := next(self.ids)] = Group(prompt, [self.reply(affinity, first_sample)])
        return request_id

    def abort(self, request_id):
        """It has ended already."""

    def step(self, *, run_ahead):
        ended, self.ended = self.ended, {}
        return ended


def observed_ids(episode):
    pairs = zip(episode.token_ids, episode.weight_versions, strict=True)
    return [token for token, version in pairs if version == OBSERVED]
