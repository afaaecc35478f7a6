"""Writes safetensors files with torch alone, since a rank's environment may lack that library."""

import ctypes
import json
import struct
from pathlib import Path
from typing import Any

import torch

from orchestrator.record.files import write_bytes

_DTYPES = {torch.float64: "F64", torch.int64: "I64", torch.float32: "F32"}


def write_tensors(path: Path, tensors: dict[str, torch.Tensor], notes: dict[str, Any]) -> None:
    header: dict[str, Any] = {"__metadata__": {"notes": json.dumps(notes)}}
    body = bytearray()
    for name in sorted(tensors, key=lambda name: -tensors[name].element_size()):  # widest first keeps them aligned
        tensor = tensors[name].cpu().contiguous()
        start = len(body)
        body += ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, len(body)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    write_bytes(path, struct.pack("<Q", len(text)) + text + body)
