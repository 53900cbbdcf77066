// Finds a token's sequence, and where that sequence's state lies, among `params.count` sequences of `params.tokens`
// tokens in all. With no `offsets` they are equally long. With no `slots`, each has the state of its own index.

// One that is padding, has a bad index or does not exist writes -1, and is not live.
struct Span {
    start: u32,
    length: u32,
    reads: i32,
    writes: i32,
    is_bad: bool,
}

#if offsets
var<workgroup> bad_offsets: atomic<u32>;
#endif

// Every thread must call this.
fn offsets_are_valid(thread: u32) -> bool {
#if offsets
    if thread == 0u {
        atomicStore(&bad_offsets, 0u);
    }
    workgroupBarrier();
    // All threads loop alike, or FXC would refuse later barriers. Those past the end repeat the last offset.
    for (var first = 0u; first <= params.count; first += THREADS) {
        let at = min(first + thread, params.count);
        let offset = u32(offsets_load(at));
        if offset > params.tokens || offset < u32(offsets_load(max(at, 1u) - 1u)) {
            atomicStore(&bad_offsets, 1u);
        }
    }
    workgroupBarrier();
    return atomicLoad(&bad_offsets) == 0u;
#else
    return true;
#endif
}

// Its tokens exist, whatever the offsets are. It is uniform if `index` is, so it may bound a loop with barriers.
fn span_of(index: u32) -> Span {
    var span = Span(0u, 0u, -1, -1, false);
    if index < params.count {
#if offsets
        span.start = min(u32(offsets_load(index)), params.tokens);
        span.length = clamp(u32(offsets_load(index + 1u)), span.start, params.tokens) - span.start;
#else
        span.length = params.tokens / params.count;
        span.start = index * span.length;
#endif
#if slots
        let pair = vec2(slots_load(index), slots_load(params.count + index));
        span.is_bad = any(vec2u(pair + 1) > vec2(params.pool_size));
        span.writes = select(pair.y, -1, span.is_bad);
        span.reads = select(pair.x, -1, span.writes < 0);
#else
        span.reads = i32(index);
        span.writes = i32(index);
#endif
    }
    return span;
}

fn checked(span: Span, is_valid: bool) -> Span {
    var result = span;
    if !is_valid {
        result = Span(0u, 0u, -1, -1, true);
    }
    return result;
}

// For a token of no sequence, this is their count or more.
fn sequence_of(token: u32) -> u32 {
#if offsets
    var index = 0u;
    for (var remaining = params.count + 1u; remaining > 1u; remaining -= remaining / 2u) {
        let middle = index + remaining / 2u;
        index = select(index, middle, u32(offsets_load(middle)) <= token);
    }
    return select(index, params.count, token < u32(offsets_load(0u)));
#else
    return token / (params.tokens / params.count);
#endif
}

// `values` if the sequence is live. Otherwise 0, or NaN for a bad index. As bits, which no driver may reason about.
fn if_live(span: Span, values: vec4f) -> vec4f {
    let fill = vec4(select(0u, 0x7fc00000u, span.is_bad));
    return bitcast<vec4f>(select(fill, bitcast<vec4u>(values), span.writes >= 0));
}
