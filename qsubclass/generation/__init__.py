"""`compile_` for generative models: a decoding loop over compiled blocks.

generate.py   takes the call, and chooses between that, a whole compiled model and neither
plan.py       finds the blocks and what they are called with, by running the model
block.py      one block as a function of plain tensors, and its stand-in in the model
cache.py      a key/value cache that is written in place
graphs.py     on a GPU: captures a step, and keeps it for as long as it fits the model
static.py     on a GPU: a step whose tensors never move, over blocks that `torch.compile` shares
loop.py       greedy decoding and sampling
warpers.py    top-p sampling without sorting the vocabulary
"""
