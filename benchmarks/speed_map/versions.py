"""The releases that this interpreter would import."""

import json
import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

PACKAGES = """torch triton transformers flashinfer-python fla-core ray uvicorn math-verify
    trl liger-kernel verl ms-swift vllm"""


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in PACKAGES.split():
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


if __name__ == "__main__":
    print(json.dumps(versions()))
