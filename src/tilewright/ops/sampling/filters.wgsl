// What the earlier launches found out about a row: its largest key, and each filter's threshold.
//
// A threshold is the largest key at or above which the weight reaches a goal. Tallies are (rows, PARTS + 1, DIGITS):
// for each part the weight at or above each pivot, and last the pivots. Digit 0's slot holds the part's whole weight.
#include "keys.wgsl"

const DIGITS = 1u << DIGIT_BITS;
const LOWEST_GAP = {{ LOWEST_GAP }};

var<workgroup> slices: array<f32, THREADS>;

fn top_key(row: u32, thread: u32) -> u32 {
    var key = 0u;
    for (var part = thread; part < PARTS; part += THREADS) {
        key = max(key, peaks_load(2u * (row * PARTS + part)));
    }
    return largest(key, thread);
}

fn is_finite(key: u32) -> bool {
    return key > ZERO_KEY - INFINITY_BITS && key < ZERO_KEY + INFINITY_BITS;
}

fn value_of(key: u32) -> f32 {
    return bitcast<f32>(select(key - ZERO_KEY, (ZERO_KEY - key) | ZERO_KEY, key < ZERO_KEY));
}

// (logit - largest logit) / temperature. Always finite.
fn gap_of(key: u32, top: u32) -> f32 {
    if is_finite(key) && is_finite(top) {
        return max((value_of(key) - value_of(top)) * params.inverse_temperature, LOWEST_GAP);
    }
    return select(LOWEST_GAP, 0.0, key == top);
}

#for name, tallies, goal in (("count", counts, "params.top_k"), ("mass", masses, "params.top_p * whole"))
fn threshold_by_{{ name }}(row: u32, thread: u32) -> u32 {
#if tallies
    let first = row * (PARTS + 1u) * DIGITS;
    let digit = thread % DIGITS;
    var own = 0.0;
    for (var at = thread; at < PARTS * DIGITS; at += THREADS) {
        own += bitcast<f32>({{ tallies.name }}_load(first + at));
    }
    let pivot = {{ tallies.name }}_load(first + PARTS * DIGITS + digit);
    slices[thread] = own;
    workgroupBarrier();
    var weight = 0.0;
    var whole = 0.0;
    for (var at = 0u; at < THREADS; at += DIGITS) {
        weight += slices[at + digit];
        whole += slices[at];
    }
    return largest(select(0u, pivot, digit == 0u || weight >= {{ goal }}), thread);
#else
    return 0u;
#endif
}
#endfor
