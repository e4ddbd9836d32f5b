"""The file for ms-swift's --external_plugins. It has a folder to itself, as that folder joins sys.path."""

import sys
from pathlib import Path

# ms-swift runs a script from its own cli folder, whose rollout.py would hide our package. It goes last.
sys.path.sort(key=lambda entry: Path(entry).parts[-2:] == ("swift", "cli"))

from rollout.models.versions import warn_if_untested

warn_if_untested("ms-swift")  # before any import from ms-swift, which another release may break

from trainer_adapters.shared.processes import prepare_nccl_for_sleep  # noqa: E402
from trainer_adapters.swift import engine, internals, settings  # noqa: E402

prepare_nccl_for_sleep()  # ms-swift loads plug-ins before it starts torch.distributed
internals.replace_vllm(check=settings.check, build_engine=engine.SwiftEngine)
