"""Results that outlive their process, so that a long comparison goes on where it stopped."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any


def kept(path: Path, compute: Callable[[], list]) -> Any:
    """The list saved at `path`. If there is none yet, compute and save it, and print its last entry."""
    if not path.exists():
        path.with_suffix(".part").write_text(json.dumps(compute()))
        path.with_suffix(".part").rename(path)
        print(path, json.loads(path.read_text())[-1], flush=True)
    return json.loads(path.read_text())
