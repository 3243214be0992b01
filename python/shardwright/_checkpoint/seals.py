"""JSON documents that hold a checksum of their own content."""

import json
import zlib
from typing import Any

SEAL = "shardwright_seal"


def _checksum(document: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({k: v for k, v in document.items() if k != SEAL}, sort_keys=True).encode())


def sealed(document: dict[str, Any]) -> dict[str, Any]:
    """The keys must be text, at any depth."""
    return document | {SEAL: _checksum(document)}


def is_intact(document: dict[str, Any], companion: str) -> bool:
    """Only sealed documents have the key `companion`, so that damage to the seal's own key shows too."""
    return document.get(SEAL) == _checksum(document) if SEAL in document or companion in document else True
