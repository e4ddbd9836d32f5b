"""Keeps the garbage collector from searching modules while they are being imported."""

import gc
import sys

USUAL = gc.get_threshold()
modules_seen, is_skipping, program_freezes = 0, False, False


def skip_while_importing(phase, info):
    """The young objects go unsearched to the oldest generation, where a full collection still finds them."""
    global modules_seen, is_skipping, program_freezes
    if phase == "start" and info["generation"] < 2 and len(sys.modules) != modules_seen:
        modules_seen = len(sys.modules)
        # What the program has frozen must stay so, and is slow to count.
        program_freezes = program_freezes or gc.get_freeze_count() > 0
        is_skipping = not program_freezes
        if is_skipping:
            gc.freeze()
    elif is_skipping:
        is_skipping = False
        gc.unfreeze()


def restore_after_a_full_collection(phase, info):
    if info["generation"] == 2:
        gc.set_threshold(*USUAL)


def install():
    gc.set_threshold(*USUAL[:2], 300)  # postpones the first full collection
    gc.callbacks.extend([skip_while_importing, restore_after_a_full_collection])
