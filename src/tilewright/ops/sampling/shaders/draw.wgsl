// The largest gap + noise among the kept tokens in each part of a row, and its column. That draws from the softmax.
//
// The noise is Gumbel's, from a hash of the state, the row and the token, as the reference defines it.
#include "filters.wgsl"
#from "part.wgsl" import each_key

fn mix_bits(word: u32) -> u32 {
    var x = (word ^ (word >> 16u)) * FIRST_MULTIPLIER;
    x = (x ^ (x >> 15u)) * SECOND_MULTIPLIER;
    return x ^ (x >> 15u);
}

fn absorb(stream: vec2u, word: u32) -> vec2u {
    let a = mix_bits(stream.x + word + INCREMENT);
    let b = mix_bits(stream.y ^ a);
    return vec2u(a + b, b);
}

// -log(-log(1 - u)). Winners have a tiny u, whose digits the series keeps.
fn gumbel(stream: vec2u, column: u32) -> f32 {
    let bits = mix_bits(mix_bits(column + stream.x) ^ stream.y);
    let u = (f32(bits) + 0.5) * (1.0 / 4294967296.0);
    let rest = (f32(~bits) + 0.5) * (1.0 / 4294967296.0);
    let series = u * (1.0 + u * (1.0 / 2.0 + u * (1.0 / 3.0 + u * (1.0 / 4.0 + u * (1.0 / 5.0 + u * (1.0 / 6.0))))));
    return -log(select(-log(rest), series, u < 0.0625));
}

// The two words that key this call's noise in one row. A row with a state of its own is that state's first.
fn stream_of(row: u32) -> vec2u {
    let at = row * params.state_stride;
    let seeded = absorb(vec2u(state_load(at), state_load(at + 1u)), 0u);
    let counted = absorb(absorb(seeded, state_load(at + 2u)), state_load(at + 3u));
    return absorb(counted, select(0u, row, params.state_stride == 0u));
}

fn run(group: u32, thread: u32) {
    let row = group / PARTS;
    let stream = stream_of(row);
    let top = top_key(row, thread);
    let threshold = min(max(threshold_by_count(row, thread), threshold_by_mass(row, thread)), top);

    var best = NO_CANDIDATE;
#call each_key()
    let gap = gap_of(key, top);
    if key >= threshold && gap >= params.least_gap {
        best = better(best, Candidate(key_of(gap + gumbel(stream, column)), column));
    }
#endcall
    best = best_in_workgroup(best, thread);
    if thread < 2u {
        winners_store(2u * group + thread, best[thread]);
    }
}
