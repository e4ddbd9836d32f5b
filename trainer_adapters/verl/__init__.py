"""Puts the engine behind veRL, which loads `plugin` through an entry point."""

from rollout.models.versions import warn_if_untested

warn_if_untested("verl")  # before any import from veRL, which another release may break
