"""Puts the engine where ms-swift expects vLLM."""

from trainer_adapters.shared.processes import prepare_nccl_for_sleep
from trainer_adapters.swift import settings
from trainer_adapters.swift.engine import SwiftEngine
from trainer_adapters.swift.internals import replace_vllm


def install() -> None:
    prepare_nccl_for_sleep()  # ms-swift loads plug-ins before it starts torch.distributed
    replace_vllm(check=settings.check, build_engine=SwiftEngine)
