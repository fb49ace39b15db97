"""`compile_` for generative models: the model's own `generate`, over compiled blocks.

generate.py   takes the call, and chooses the engine and the loop
session.py    for the length of a call, sends the model's blocks to their packages
plan.py       gives each kind of block a package, and checks it against the block
probe.py      finds what the blocks are called with, and what state they keep, by running a copy
calls.py      one block as a function of plain tensors
cache.py      lets transformers' key/value cache be written in place
loop.py       greedy decoding and sampling; draft.py guesses ahead for it
warpers.py    top-p sampling without sorting the vocabulary
encoders.py   the same packages, for the blocks of a text encoder
graphs.py     on a GPU: captures a step, and keeps it for as long as it fits the model
static.py     on a GPU: a step whose tensors never move, over blocks that `torch.compile` shares
"""
