"""Postpones a process's first full garbage collection until its imports are over.

scripts/test puts this folder on PYTHONPATH. The tests start hundreds of processes that import torch and
transformers, and each would spend a tenth of that time searching the new modules for garbage.
"""

import gc

USUAL = gc.get_threshold()


def restore_after_a_full_collection(phase, info):
    if info["generation"] == 2:
        gc.set_threshold(*USUAL)


gc.set_threshold(*USUAL[:2], 300)
gc.callbacks.append(restore_after_a_full_collection)
