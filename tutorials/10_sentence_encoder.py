"""Calibrate a sentence encoder by using it, save it, and load it packed in a new process.

python tutorials/10_sentence_encoder.py [MODEL]    (needs sentence-transformers)
"""

import subprocess
import sys
import tempfile
from pydoc_data.topics import topics

from sentence_transformers import SentenceTransformer

import qsubclass as qs

name = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"
encoder = SentenceTransformer(name, device="cpu")
texts = topics["types"].split("\n\n")  # some English that every Python has
question = "How deep is the river?"
before = encoder.encode(question)

# The function runs once. Each call that reaches the model is recorded, with its padding mask.
# Give it a few hundred texts like the ones that you will encode.
print(qs.quantize_(encoder, qs.gptq_int4(group_size=32), calibration=lambda: encoder.encode(texts)))
cosine = encoder.similarity(before, encoder.encode(question)).item()
print(f"Cosine to the float model's vector: {cosine:.4f}")

LATER = """
import sys
import qsubclass.integrations.transformers  # with this, the usual loaders keep our folders packed
from sentence_transformers import SentenceTransformer

encoder = SentenceTransformer(sys.argv[1], device="cpu")
answers = ["The water is three metres deep at the bridge.", "The bakery opens at seven."]
best = encoder.similarity(encoder.encode(sys.argv[2]), encoder.encode(answers)).argmax()
print(sum(type(p).__name__ == "AffineQuantizedTensor" for p in encoder.parameters()), end=" ")
print("weights are packed. The best answer:", answers[best])
"""
with tempfile.TemporaryDirectory() as folder:
    encoder.save(folder)
    said = subprocess.check_output([sys.executable, "-c", LATER, folder, question], text=True)
    print(said, end="")
