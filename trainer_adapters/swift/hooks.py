"""Puts the engine where ms-swift expects vLLM."""

from trainer_adapters.swift import settings
from trainer_adapters.swift.engine import SwiftEngine
from trainer_adapters.swift.internals import replace_vllm


def install() -> None:
    replace_vllm(check=settings.check, build_engine=SwiftEngine)
