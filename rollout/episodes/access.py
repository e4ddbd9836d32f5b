"""Points an agent's SDKs at the run's endpoint, and at nothing else. It must not import torch."""

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

HOST = "127.0.0.1"
NO_TRACING = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ANONYMIZED_TELEMETRY": "false",
    "DO_NOT_TRACK": "1",
}
_MAKERS_CREDENTIAL = re.compile(
    r"(.*_)?(OPENAI|ANTHROPIC|CODEX|CLAUDE)_(.*_)?(KEY|TOKEN|SECRET|HEADERS|PROFILE|PROXY)(_.*)?"
)


@dataclass(frozen=True)
class Access:
    """How one episode reaches the endpoint."""

    port: int
    key: str
    source: str = HOST
    """The loopback address that its process connects from."""

    def variables(self) -> dict[str, str]:
        url = f"http://{HOST}:{self.port}"
        return {
            "OPENAI_BASE_URL": f"{url}/v1",
            "OPENAI_API_BASE": f"{url}/v1",  # LangChain, LlamaIndex and LiteLLM read these two first
            "ANTHROPIC_API_BASE": url,
            "ANTHROPIC_API_URL": url,
            "ANTHROPIC_BASE_URL": url,
            "OPENAI_API_KEY": self.key,
            "ANTHROPIC_API_KEY": self.key,
        }

    def environment(self) -> dict[str, str]:
        """For the process that imports the agent's file."""
        kept = {name: value for name, value in os.environ.items() if not is_withheld(name)}
        direct = ",".join(filter(None, [kept.get("no_proxy") or kept.get("NO_PROXY"), HOST]))
        return kept | NO_TRACING | self.variables() | {"no_proxy": direct, "NO_PROXY": direct}

    def take(self) -> None:
        """In the episode's process.

        A client that was made at import has a key that all episodes share. The endpoint tells its calls
        apart by the address that they come from.
        """

        def bind(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "socket.connect" and arguments[1] == (HOST, self.port):
                with suppress(OSError):  # the client has bound it itself
                    arguments[0].bind((self.source, 0))

        os.environ.update(self.variables())
        sys.addaudithook(bind)


def finish_importing_sdks() -> None:
    """They import much of themselves at their first use, which every episode would otherwise repeat."""
    for module, client_name, resources in (
        ("openai", "OpenAI", ("chat", "responses")),
        ("anthropic", "Anthropic", ("messages",)),
    ):
        if client_class := getattr(sys.modules.get(module), client_name, None):
            with client_class() as client:
                for resource in resources:
                    getattr(client, resource, None)


def is_withheld(variable: str) -> bool:
    """Whether it is one of the user's own credentials for OpenAI or Anthropic."""
    return bool(_MAKERS_CREDENTIAL.fullmatch(variable.upper()))
