"""Binds the decoding kernels to torch."""

from tilewright.ops.decoding.triton import tokens
from tilewright.runtime.triton.binding import bind

resolve = bind("input_tokens", tokens.resolve, fake=lambda given, _: given.new_empty(given.shape))
commit = bind("commit_tokens", tokens.commit, fake=lambda *_: None, mutates=("dst", "state"))
