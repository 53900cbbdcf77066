// The largest gap + noise among the kept tokens in each part of a row, and its column.
//
// The noise is Gumbel's, from a hash of the state, the row and the token, as the reference defines it.
#include "filters.wgsl"
#from "part.wgsl" import each_key

fn stir(word: u32) -> u32 {
    var x = (word ^ (word >> 16u)) * FIRST_MULTIPLIER;
    x = (x ^ (x >> 15u)) * SECOND_MULTIPLIER;
    return x ^ (x >> 15u);
}

fn absorb(stream: vec2u, word: u32) -> vec2u {
    let a = stir(stream.x + word + INCREMENT);
    let b = stir(stream.y ^ a);
    return vec2u(a + b, b);
}

// -log(-log(1 - u)). Winners have a tiny u, whose digits the series keeps.
fn gumbel(stream: vec2u, column: u32) -> f32 {
    let bits = stir(stir(column + stream.x) ^ stream.y);
    let u = (f32(bits) + 0.5) * (1.0 / 4294967296.0);
    let rest = (f32(~bits) + 0.5) * (1.0 / 4294967296.0);
    let series = u * (1.0 + u * (1.0 / 2.0 + u * (1.0 / 3.0 + u * (1.0 / 4.0 + u * (1.0 / 5.0 + u * (1.0 / 6.0))))));
    return -log(select(-log(rest), series, u < 0.0625));
}

fn run(group: u32, thread: u32) {
    let row = group / PARTS;
    let at = row * params.state_stride;
    let seeded = absorb(vec2u(state_load(at), state_load(at + 1u)), 0u);
    let counted = absorb(absorb(seeded, state_load(at + 2u)), state_load(at + 3u));
    let stream = absorb(counted, select(0u, row, params.state_stride == 0u));
    let top = top_key(row, thread);
    let threshold = min(max(threshold_by_count(row, thread), threshold_by_mass(row, thread)), top);

    var best = NO_CANDIDATE;
#call each_key()
    let gap = gap_of(key, top);
    if key >= threshold && gap >= params.least_gap {
        best = better(best, vec2u(key_of(gap + gumbel(stream, column)), column));
    }
#endcall
    best = best_in_workgroup(best, thread);
    if thread < 2u {
        winners_store(2u * group + thread, best[thread]);
    }
}
