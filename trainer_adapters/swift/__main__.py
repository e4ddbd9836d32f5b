"""Prints the path to give to ms-swift's --external_plugins."""

from pathlib import Path

print(Path(__file__).parent / "plugin" / "rollout_plugin.py")
