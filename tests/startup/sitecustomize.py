"""Makes the tests' processes start sooner. scripts/test puts this folder on PYTHONPATH.

The tests start hundreds of processes that import torch and transformers, and do little else.
"""

import sys

import quick_collections
import quick_transformers

quick_collections.install()
sys.meta_path.insert(0, quick_transformers.Finder())
