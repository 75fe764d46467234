"""Where lookup keeps what it can make again: compiled kernels, converted models, cost curves."""

import os
from pathlib import Path

import platformdirs


def user_cache_folder() -> Path:
    return Path(os.environ.get("LOOKUP_CACHE_DIR") or platformdirs.user_cache_dir("lookup"))
