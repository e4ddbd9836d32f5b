"""Real tokenizers of the two kinds whose tokens can split a character, both within the tiny vocabulary."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

from tests.models import VOCAB

TEMPLATE = "{% for message in messages %}<s>{{ message.content }}{% endfor %}"
CORPUS = "the cat sat on a mat . 世界 你好 é 😀 \n the hat ab"


def fallback_tokenizer():
    """As Llama 2's: a mark for the space, and a token for each byte of what it has no piece for."""
    merges = [
        ("▁", "t"),
        ("h", "e"),
        ("▁t", "he"),
        ("a", "t"),
        ("▁", "a"),
        ("▁", "c"),
        ("▁c", "at"),
        ("▁", "▁"),
    ]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "<s>", "</s>", "<unk>", *"▁abcehmnost.é界"]
    pieces += ["".join(merge) for merge in merges]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    return LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True, chat_template=TEMPLATE)


def byte_level_tokenizer():
    """As Qwen's: some of its merges end, or begin, inside a character."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB - 30,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<s>", "</s>", "<unk>"],
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


KINDS = {"fallback": fallback_tokenizer, "byte_level": byte_level_tokenizer}
