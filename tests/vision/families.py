"""A tiny random model of each family with vision, and transformers as the reference for it."""

import base64
import copy
import io
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    ProcessorMixin,
)

from rollout.models.registry import read_config
from rollout.models.vision.families import placeholder_ids_of
from rollout.training.delta_rule import fla_hidden
from tests.models import ARCHITECTURES, BOS, EOS, VOCAB, byte_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
START, IMAGE, END, VIDEO = range(258, 262)
TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
QWEN_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 4}
QWEN3_TOWER = QWEN_TOWER | {"out_hidden_size": 64, "num_position_embeddings": 16}
QWEN_IDS = {
    "vision_start_token_id": START,
    "image_token_id": IMAGE,
    "vision_end_token_id": END,
    "video_token_id": VIDEO,
}
QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 24,
    "patch_size": 4,
}


def _rotation(sections, **more):
    return {
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, **more}
    }


QWEN3_5_ROTATION = _rotation([3, 3, 2], mrope_interleaved=True, partial_rotary_factor=0.25)
FAMILIES = {
    "qwen3_5": {
        "text_config": TEXT | ARCHITECTURES["qwen3_5"] | QWEN3_5_ROTATION,
        "vision_config": QWEN3_TOWER,
        "tie_word_embeddings": True,
        **QWEN_IDS,
    },
    "qwen3_5_moe": {
        "text_config": TEXT | ARCHITECTURES["qwen3_5_moe"] | QWEN3_5_ROTATION,
        "vision_config": QWEN3_TOWER,
        **QWEN_IDS,
    },
    "qwen3_vl": {
        "text_config": TEXT | _rotation([12, 10, 10], mrope_interleaved=True),
        "vision_config": QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]},
        **QWEN_IDS,
    },
    "qwen2_5_vl": {
        "text_config": TEXT | {"hidden_size": 256} | _rotation([8, 12, 12]),
        "vision_config": QWEN_TOWER
        | {"out_hidden_size": 256, "window_size": 16, "fullatt_block_indexes": [1]},
        **QWEN_IDS,
    },
    "gemma3": {
        # transformers' whole model leaves a soft cap out, and no such model has one.
        "text_config": TEXT | ARCHITECTURES["gemma3"] | {"final_logit_softcapping": None},
        "vision_config": TOWER | {"vision_use_head": False},
        "mm_tokens_per_image": 9,
        "boi_token_index": START,
        "image_token_index": IMAGE,
        "eoi_token_index": END,
    },
    "idefics3": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": TOWER,
        "image_token_id": IMAGE,
        "pad_token_id": EOS,
    },
    "llava": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": TOWER | {"model_type": "clip_vision_model", "patch_size": 8},
        "image_token_index": IMAGE,
    },
}
NAMED = ["qwen3_5", "qwen3_vl", "qwen2_5_vl", "gemma3", "idefics3"]
TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role[0] }}:"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}</s>{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)


def save_tiny_vision_model(folder, family, seed=0, padded=True):
    """If `padded`, its vocabulary has more rows than its tokenizer has tokens."""
    parts, settings = _processor_parts(family), copy.deepcopy(FAMILIES[family])
    if not padded:
        settings["text_config"]["vocab_size"] = len(getattr(parts[0], "tokenizer", parts[0]))
    torch.manual_seed(seed)
    with fla_hidden():
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_norm = "norm" in name or "ln_q" in name
            mean = parameter.mean().item() if is_norm else -3.0 if "A_log" in name else 0.0
            inputs = parameter[0].numel() if parameter.ndim > 3 else parameter.shape[-1]
            parameter.copy_(parameter.normal_(mean, inputs**-0.5 * 1.5).bfloat16())
    model.save_pretrained(folder)
    for part in parts:
        part.save_pretrained(folder)
    return folder


def shun_placeholders(folder):
    """As a real model does. A trainer that asks for the log-probs of what can be drawn then gets its own."""
    model = Reference(folder).model
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 10
        model.lm_head.weight[placeholder_ids_of(read_config(folder)), 0] = -30
    model.save_pretrained(folder)
    return folder


def _processor_parts(family):
    tokenizer = byte_tokenizer(answers=True)
    tokenizer.pad_token = tokenizer.eos_token

    def learn(tokens, marker):
        tokenizer.add_special_tokens({"additional_special_tokens": tokens})
        tokenizer.chat_template = TEMPLATE.replace("MARKER", marker)
        return {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}

    if family.startswith("qwen"):
        learn([*QWEN_TOKENS, "<|im_end|>"], "".join(QWEN_TOKENS[:3]))
        size = {"shortest_edge": 8 * 8 * 2, "longest_edge": 8 * 8 * 40}
        return [tokenizer, transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size)]
    square = {"height": 24, "width": 24}
    if family == "gemma3":
        names = {"boi_token": "<start_of_image>", "image_token": "<soft>", "eoi_token": "<end_of_image>"}
        text = learn(list(names.values()), names["boi_token"])
        tokenizer._set_model_specific_special_tokens(names)
        tokenizer.init_kwargs |= names
        pixels = transformers.Gemma3ImageProcessorPil(size=square)
        return [transformers.Gemma3Processor(pixels, **text, image_seq_length=9)]
    if family == "idefics3":
        text = learn(
            ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"], "<image>"
        )
        pixels = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 48}, max_image_size={"longest_edge": 24}
        )
        return [transformers.Idefics3Processor(pixels, **text, image_seq_len=9)]
    pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 24}, crop_size=square)
    patches = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return [transformers.LlavaProcessor(pixels, **learn(["<unused>", "<image>"], "<image>"), **patches)]


def whole_processor(folder):
    """Qwen's is built without its part for videos, which needs torchvision."""
    model_type = AutoConfig.from_pretrained(folder).model_type
    if not model_type.startswith("qwen"):
        return AutoProcessor.from_pretrained(folder)
    kind = transformers.Qwen2_5_VLProcessor if model_type == "qwen2_5_vl" else transformers.Qwen3VLProcessor
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with patch.object(ProcessorMixin, "check_argument_for_proper_class"):
        return kind(
            transformers.Qwen2VLImageProcessorPil.from_pretrained(folder),
            tokenizer,
            None,
            tokenizer.chat_template,
        )


class Reference:
    """transformers' own processor and whole model, on one chat at a time."""

    def __init__(self, folder, **image_options):
        with fla_hidden():
            self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
        self.processor, self._image_options = whole_processor(folder), image_options
        if "image_seq_len" in image_options:  # which a call cannot set
            self.processor.image_seq_len = image_options.pop("image_seq_len")

    def inputs(self, messages):
        images = images_of(messages)
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        options = {"images": [images], **self._image_options} if images else {}
        return dict(self.processor(text=[text], add_special_tokens=False, return_tensors="pt", **options))

    def prompt_ids(self, messages):
        return self.inputs(messages)["input_ids"][0].tolist()

    def logits(self, messages, token_ids):
        """Those that predict each of token_ids."""
        inputs, more = self.inputs(messages), torch.tensor([token_ids[:-1]], dtype=torch.long)
        del inputs["attention_mask"]
        inputs["input_ids"] = torch.cat([inputs["input_ids"], more], 1)
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], more * 0], 1)
        return self.model(**inputs, use_cache=False).logits[0, -len(token_ids) :].float()

    def logprobs(self, messages, token_ids, temperature=1.0):
        logprobs = (self.logits(messages, token_ids) / temperature).log_softmax(-1)
        return logprobs[range(len(token_ids)), token_ids]

    @torch.no_grad()
    def assert_drew(self, chats, groups, temperature=1.0, tolerance=1e-4):
        for messages, group in zip(chats, groups, strict=True):
            assert group.prompt_ids == self.prompt_ids(messages)
            for sample in group.samples:
                expected = self.logprobs(messages, sample.token_ids, temperature)
                torch.testing.assert_close(torch.tensor(sample.logprobs), expected, atol=tolerance, rtol=0)


def picture(width, height, seed=0):
    """Coarse noise, which is still there after any scaling."""
    noise = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.NEAREST)


def file_of(image, kind="PNG", **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(file_of(image)).decode()


def chat(*parts, role="user"):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in parts
    ]
    return [{"role": role, "content": content}]


def images_of(messages):
    return [part["image"] for each in messages for part in each["content"] if part["type"] == "image"]


WIDE, TALL, LARGE = picture(56, 24), picture(19, 45, 1), picture(300, 200, 2)
CHATS = [
    chat("No picture here."),
    chat(WIDE, "What is this?"),
    chat(picture(56, 24, 3), "What is this?"),
    chat("Compare ", TALL, LARGE, " with ", TALL, "."),
    chat(WIDE, "Look.") + chat("I see.", role="assistant") + chat("And now", TALL),
]
