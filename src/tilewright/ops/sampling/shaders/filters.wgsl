// What the earlier launches found out about a row: its largest key, and each filter's threshold.
//
// A threshold is the largest key at or above which the weight reaches a goal. Tallies are (rows, PARTS + 1, DIGITS):
// for each part the weight at or above each pivot, and last the pivots. Digit 0's slot holds the part's whole weight.
#include "keys.wgsl"

const DIGITS = 1u << DIGIT_BITS;
const LOWEST_GAP = {{ LOWEST_GAP }};

// Thread t's share of the weight at pivot t % DIGITS.
var<workgroup> shares: array<f32, THREADS>;

fn top_key(row: u32, thread: u32) -> u32 {
    var key = NAN_KEY;
    for (var part = thread; part < PARTS; part += THREADS) {
        key = max(key, peaks_load(2u * (row * PARTS + part)));
    }
    return largest(key, thread);
}

// (logit - largest logit) / temperature. Always finite.
fn gap_of(key: u32, top: u32) -> f32 {
    if is_finite(key) && is_finite(top) {
        return max((value_of(key) - value_of(top)) * params.inverse_temperature, LOWEST_GAP);
    }
    return select(LOWEST_GAP, 0.0, key == top);
}

// A threshold as far as its tallies settle it. With none, it keeps every token.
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
    shares[thread] = own;
    workgroupBarrier();
    var weight = 0.0;
    var whole = 0.0;
    for (var at = 0u; at < THREADS; at += DIGITS) {
        weight += shares[at + digit];
        whole += shares[at];
    }
    return largest(select(NAN_KEY, pivot, digit == 0u || weight >= {{ goal }}), thread);
#else
    return NAN_KEY;
#endif
}
#endfor
