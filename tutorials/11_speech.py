"""Calibrate Whisper through its pipeline, save it, and load it packed in a new process.

python tutorials/11_speech.py FOLDER [MODEL]    (FOLDER holds 16-bit mono WAV clips at 16 kHz)
"""

import subprocess
import sys
import tempfile
import wave
from pathlib import Path

import numpy as np
from transformers import pipeline

import qsubclass as qs


def read(file: Path) -> np.ndarray:
    with wave.open(str(file)) as clip:
        if clip.getparams()[:3] != (1, 2, 16_000):
            raise ValueError(f"{file} must be mono, 16-bit and 16 kHz")
        return np.frombuffer(clip.readframes(clip.getnframes()), "<i2") / np.float32(2**15)


first, *others = map(read, sorted(Path(sys.argv[1]).glob("*.wav")))
name = sys.argv[2] if len(sys.argv) > 2 else "openai/whisper-tiny"
pipe = pipeline("automatic-speech-recognition", name, dtype="float32", device="cpu")
print("Float: ", pipe(first)["text"])

# Each clip becomes one call: its features for the encoder, and its transcript for the decoder.
print(qs.quantize_(pipe.model, qs.gptq_int4(group_size=32), calibration=lambda: pipe(others)))

LATER = """
import sys
import numpy as np
import qsubclass.integrations.transformers  # with this, the usual loaders keep our folders packed
from transformers import pipeline

pipe = pipeline("automatic-speech-recognition", sys.argv[1], device="cpu")
assert type(pipe.model.model.encoder.layers[0].fc1.weight).__name__ == "AffineQuantizedTensor"
print("Packed:", pipe(np.frombuffer(sys.stdin.buffer.read(), np.float32))["text"])
"""
with tempfile.TemporaryDirectory() as folder:
    qs.save_pretrained(pipe.model, folder)  # with its feature extractor and tokenizer
    said = subprocess.check_output([sys.executable, "-c", LATER, folder], input=first.tobytes())
    print(said.decode(), end="")
