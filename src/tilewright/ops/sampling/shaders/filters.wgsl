// What the earlier launches found out about a row: its largest key, and each filter's threshold.
//
// A threshold is the largest key at or above which the weight reaches a target. The radix select's histograms are
// cumulative, and (rows, SPLITS + 1, RADIX): for each split the weight at or above each pivot, and last the pivots.
// Digit 0's bin holds the split's total weight.
#include "keys.wgsl"
#include "settings.wgsl"

const RADIX = 1u << RADIX_BITS;

// Thread t's partial sum of the weight at pivot t % RADIX.
var<workgroup> partial_sums: array<f32, THREADS>;

fn row_max_key(row: u32, thread: u32) -> u32 {
    var key = NAN_KEY;
    for (var split = thread; split < SPLITS; split += THREADS) {
        key = max(key, maxima_load(2u * (row * SPLITS + split)));
    }
    return largest(key, thread);
}

// (logit - largest logit) / temperature. Always finite.
fn gap_of(key: u32, max_key: u32, own: Settings) -> f32 {
    if is_finite(key) && is_finite(max_key) {
        return max((value_of(key) - value_of(max_key)) * own.inverse_temperature, LOWEST_GAP);
    }
    return select(LOWEST_GAP, 0.0, key == max_key);
}

// A threshold as far as its histograms determine it. With none, or with its filter off, it keeps every token.
#set top_k = ("count", counts, "own.top_k == 0.0", "own.top_k")
#set top_p = ("mass", masses, "own.top_p >= 1.0", "own.top_p * total_weight")
#for name, histograms, is_off, wanted in (top_k, top_p)
fn threshold_by_{{ name }}(row: u32, thread: u32, own: Settings) -> u32 {
#if histograms
    if {{ is_off }} {
        return NAN_KEY;
    }
    let first = row * (SPLITS + 1u) * RADIX;
    let digit = thread % RADIX;
    var sum = 0.0;
    for (var at = thread; at < SPLITS * RADIX; at += THREADS) {
        sum += bitcast<f32>({{ histograms.name }}_load(first + at));
    }
    let pivot = {{ histograms.name }}_load(first + SPLITS * RADIX + digit);
    partial_sums[thread] = sum;
    workgroupBarrier();
    var weight = 0.0;
    var total_weight = 0.0;
    for (var at = 0u; at < THREADS; at += RADIX) {
        weight += partial_sums[at + digit];
        total_weight += partial_sums[at];
    }
    return largest(select(NAN_KEY, pivot, digit == 0u || weight >= {{ wanted }}), thread);
#else
    return NAN_KEY;
#endif
}
#endfor
