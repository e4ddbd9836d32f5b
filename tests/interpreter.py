"""Spares Triton's interpreter work that has no effect on any result."""

from dataclasses import replace
from functools import cache

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def speed_up_the_interpreter():
    builder = interpreter.interpreter_builder
    # It works every integer sum out again in 64 bits, for an assertion that it makes only with `debug`.
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    patch_the_language_once()
    look_fp8_up()


def patch_the_language_once():
    """It patches all of `tl` at every call of one jit function by another, such as `tl.sum`."""
    patch_language, patched = interpreter._patch_lang, set()
    launch = interpreter.GridExecutor.__call__

    def launch_anew(executor, *arguments, **keywords):
        patched.clear()
        try:
            return launch(executor, *arguments, **keywords)
        finally:
            patched.clear()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch_anew, patch_once


def look_fp8_up():
    convert = interpreter._convert_float

    @cache
    def table_of(*conversion):
        return convert(np.arange(256, dtype=np.uint8), *conversion)

    def convert_or_look_up(values, source, target, rounding):
        if source == tl.float8e4nv:
            return table_of(source, target, rounding)[values.view(np.uint8)]
        return convert(values, source, target, rounding)

    interpreter._convert_float = convert_or_look_up
