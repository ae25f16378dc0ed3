"""The pipeline's stages: each reads its settings and artifacts, calls the library, and writes. Run with `python -m`.

This checkout's src/ goes first on the path, for child processes too, so that a queued experiment runs the code that
it was queued with and not the editable install.
"""

import os
import sys
from pathlib import Path

_SOURCE = str(Path(__file__).resolve().parent.parent / "src")
sys.path.insert(0, _SOURCE)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (_SOURCE, os.environ.get("PYTHONPATH"))))
