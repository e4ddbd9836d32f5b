"""Shortens the import of transformers."""

import marshal
import os
from importlib.machinery import PathFinder, SourceFileLoader
from zlib import crc32

CACHE = os.path.join(os.path.dirname(__file__), "__pycache__")


class Finder:
    def find_spec(self, name, path, target=None):
        if name != "transformers.utils.import_utils":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = Loader(name, spec.origin)
        return spec


class Loader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        module.create_import_structure_from_path = stored(module.create_import_structure_from_path)
        # Only the tests need SciPy, and transformers would import it for the losses of object detection.
        module.is_scipy_available = lambda: False


def stored(scan):
    """Keeps the index of its models, for which each import would read thousands of source files."""

    def index_of(path):
        folder = os.path.dirname(path) if os.path.isfile(path) else os.fspath(path)
        if not folder.endswith("/transformers/models"):
            return scan(path)
        installed = f"{folder} {os.stat(f'{folder}/__init__.py').st_mtime_ns}"
        cached = f"{CACHE}/transformers-{crc32(installed.encode())}"
        if not os.path.exists(cached):
            os.makedirs(CACHE, exist_ok=True)
            with open(f"{cached}.{os.getpid()}", "wb") as file:
                marshal.dump(scan(path), file)
            os.replace(file.name, cached)
        with open(cached, "rb") as file:
            return marshal.loads(file.read())

    return index_of
