"""Data as the page stores it: JSON that a browser can parse, and deflated JSON for what it draws only on demand."""

import base64
import json
import math
import zlib
from typing import Any


def json_text(data: Any) -> str:
    return json.dumps(_finite(data), separators=(",", ":"))


def pack(data: Any) -> str:
    return base64.b64encode(zlib.compress(json_text(data).encode(), 9)).decode()


def unpack(text: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(text)))


def _finite(data: Any) -> Any:
    """Floats to seven digits, which is more than the page shows, and without the NaN that a browser cannot parse."""
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [each if type(each) is int else _finite(each) for each in data]
    if isinstance(data, float):
        return float(f"{data:.7g}") if math.isfinite(data) else None
    return data
