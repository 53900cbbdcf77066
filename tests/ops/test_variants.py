"""A new batch size or length compiles nothing: each kernel has a few variants for small and large work, and no more.

No kernel runs here. Each launch goes to the code with which Triton decides whether it has seen the like before.
"""

import functools
from collections import defaultdict

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

import tilewright as tw
from tilewright.bench import sweep, sweep_pairs
from tilewright.bench.sweep_pairs import Arrays
from tilewright.runtime.rules import forced
from tilewright.runtime.triton.launch import Target, intercepted, target_of

H100 = Target("sm_90", 132, 227 * 1024)
FIRST_SIZES = (1, 2, 3, 5, 9, 16, 17, 33, 64, 65, 129, 256, 513, 1000, 2049, 8192, 8193)
LATER_SIZES = (4, 7, 12, 32, 48, 100, 512, 777, 4096, 20011)
# How many classes of size an op may tell apart, where that is more than one. docs/performance.md gives the range.
SIZE_CLASSES = {
    "scatter": 2,
    "rope": 2,
    "write_kv": 2,
    "attention": 2,
    "prefill": 2,
    "linear": 3,
    "quantized_linear": 7,
    "moe": 4,
    "grouped_linear": 4,
}


class Undrawn(Arrays):
    def normal(self, *shape, scale=1.0, dtype=None):
        self.leaves.append(
            torch.empty(shape, dtype=dtype or self.dtype, device=self.place, requires_grad=self.backward)
        )
        return self.leaves[-1]


def paged_decode(arrays, size, dim):
    batch, pages = 1 + size % 19, size
    q, k, v = arrays.normal(batch, 1, 8, dim), *(arrays.normal(size, 16, 2, dim) for _ in range(2))
    table, lengths = arrays.integers(size, batch, pages).int(), arrays.integers(16, batch).int()
    return (lambda: tw.attention(q, k, v, block_table=table, kv_len=lengths),)


def paged_step(arrays, size, dim):
    sequences, tokens = 1 + size % 41, size + 20
    q, k, v = arrays.normal(tokens, 8, dim), *(arrays.normal(size, 64, 2, dim) for _ in range(2))
    table, offsets = arrays.integers(size, sequences, size).int(), arrays.integers(size, sequences + 1).int()
    return (lambda: tw.attention_packed(q, k, v, offsets, offsets, tokens, 64 * size, causal=True, block_table=table),)


def cached_prefill(arrays, size, dim):
    batch, capacity = 1 + size % 3, size + size % 5
    qkv, caches = arrays.normal(batch, size, 3 * dim), [arrays.normal(batch, capacity, 1, dim) for _ in range(2)]
    positions, inv_freq = arrays.integers(size, batch, size), arrays.normal(dim // 2, dtype=torch.float32)
    lengths = arrays.integers(size, batch).int()
    return (
        lambda: tw.attention(
            tw.rope_and_cache(qkv, positions, inv_freq, *caches), *caches, causal=True, kv_len=lengths
        ),
    )


@functools.cache
def quantized_weight(width, place):
    return tw.quantize(torch.ones(16, width, device=place), "q4_0")


def quantized_linear(arrays, size, width):
    x, weight = arrays.normal(size, 32 * width), quantized_weight(32 * width, arrays.place)
    return (lambda: tw.linear(x, weight),)


def _delta_operands(arrays, tokens, dim):
    return [arrays.normal(*tokens, *shape) for shape in [(2, dim), (2, dim), (4, dim), (4,), (4,)]]


def delta_rule(arrays, size, dim):
    operands = _delta_operands(arrays, (1 + size % 3, size), dim)
    return (lambda: tw.gated_delta_rule(*operands),)


def packed_delta_rule(arrays, size, dim):
    operands, offsets = _delta_operands(arrays, (size,), dim), arrays.integers(size, 2 + size % 41).int()
    return (lambda: tw.gated_delta_rule(*operands, offsets=offsets),)


MORE_PAIRS = {
    pair.__name__: pair
    for pair in (paged_decode, paged_step, cached_prefill, quantized_linear, delta_rule, packed_delta_rule)
}
# With a gradient, `linear` is torch's own matmul.
JOBS = [job for job in sweep.JOBS if (job.pair, job.backward) != ("linear", True)]
JOBS += [sweep.Job(name, ()) for name in MORE_PAIRS]
JOBS += [sweep.Job(name, (), backward=True) for name in ("delta_rule", "packed_delta_rule")]


BINDERS = {}


def binder_of(kernel):
    """By id, since a Gluon kernel that calls interpreted functions has no hash."""
    if id(kernel) not in BINDERS:
        compiled = kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn, **kernel.kwargs)
        backend = make_backend(GPUTarget("cuda", 90, 32))
        BINDERS[id(kernel)] = create_function_from_signature(compiled.signature, compiled.params, backend)
    return BINDERS[id(kernel)]


def variants_at(job, width, size, place):
    """For each kernel's name, its variants: each is the set of what its arguments and options are compiled as."""
    found = defaultdict(set)

    def note(kernel, args, constants):
        bound, specialization, options = binder_of(kernel)(*args, **constants)
        found[kernel.fn.__name__].add(frozenset((*zip(bound, map(str, specialization), strict=True), *options.items())))

    with intercepted(note), forced({f"triton.target.{field}": value for field, value in H100._asdict().items()}):
        assert target_of(torch.device(place)) == H100
        arrays = Undrawn(job.dtypes[-1], torch.device(place), job.backward)
        ours = (MORE_PAIRS.get(job.pair) or sweep_pairs.find_pair(job.pair))(arrays, size, width)[0]
        (sweep_pairs.with_backward(ours, arrays.leaves) if job.backward else ours)()
    return found


def differences(variants):
    return sorted(map(str, frozenset.union(*variants) - frozenset.intersection(*variants)))


@pytest.mark.parametrize("width", [64, 37])
@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.name)
def test_sizes_fall_into_a_few_classes(job, width, place):
    first, later = ([variants_at(job, width, size, place) for size in sizes] for sizes in (FIRST_SIZES, LATER_SIZES))
    classes = max([count for word, count in SIZE_CLASSES.items() if word in job.pair], default=1)
    for kernel in {name for call in first + later for name in call}:
        known, new = (set().union(*(call[kernel] for call in calls)) for calls in (first, later))
        assert new <= known, f"{kernel} compiles again, for {differences(known | new)}"
        uses = max(len(call[kernel]) for call in first)
        assert len(known) <= classes * uses, f"{kernel} has {len(known)} variants, by {differences(known)}"


def test_the_launches_of_a_backward_pass_are_intercepted_too(place):
    """On a GPU, autograd has a thread of its own."""
    x, launches = torch.ones(3, 64, device=place, requires_grad=True), []
    with intercepted(lambda *launch: launches.append(launch)):
        y = tw.rms_norm(x, torch.ones(64, device=place))
        launches.clear()
        y.sum().backward()
    assert launches
