"""streamer.py URL: loads a safetensors file with Run:ai's Model Streamer, and keeps its tensors."""

import mmap
import sys

from runai_model_streamer import SafetensorsStreamer
from serve import serve


def touch():
    """Reads one byte of every page."""
    return [hash(tensor.numpy()[:: mmap.PAGESIZE].tobytes()) for tensor in tensors]


with SafetensorsStreamer() as streamer:
    streamer.stream_file(sys.argv[1])
    # With no memory limit set, the streamer reuses no buffer, so these need no copy.
    tensors = [tensor for _, tensor in streamer.get_tensors()]
    serve(touch)
