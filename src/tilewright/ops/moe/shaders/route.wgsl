// experts = the TOP_K of score(logits) + bias;  weights = their scores, divided by their sum if RENORMALIZE
//
// A workgroup owns a token. An expert's rank is the number of experts that beat it, so all ranks are found at once,
// and are distinct. They are counted on integer keys, in which NaN and the infinities are ordered like other values.
#include "math.wgsl"
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("reduce_max", "f32", "max") }}
{{ workgroup_reduce("reduce_sum", "f32", "sum") }}
#set SOFTMAX = SCORE == "softmax"

var<workgroup> keys: array<i32, EXPERTS>;
var<workgroup> chosen: array<f32, TOP_K>;

// NaN ranks with -inf.
fn sort_key(value: f32) -> i32 {
    let bits = bitcast<i32>(value);
    let magnitude = bits & 0x7fffffff;
    return select(select(magnitude, -magnitude, bits < 0), -0x7f800000, is_nan(value));
}

// A score is exp(exponent) * factor, up to a divisor. In this form, the weights survive where every sigmoid is 0.
fn exponent(logit: f32) -> f32 {
    return select({{ "logit" if SOFTMAX else "min(logit, 0.0)" }}, LOWEST, bitcast<u32>(logit) == NEGATIVE_INFINITY_BITS);
}

fn unnormalized(logit: f32, row_max: f32) -> f32 {
    return select(exp(exponent(logit) - row_max){{ " * sigmoid(abs(logit))" if not SOFTMAX }}, logit, is_nan(logit));
}

fn run(group: u32, thread: u32) {
    let row = group * EXPERTS;
    var row_max = LOWEST;
    var row_sum = 0.0;
#if SOFTMAX and (bias or not RENORMALIZE)
    // Only these cases need the softmax over every expert. Without a bias, the logits rank as the scores do.
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        row_max = max(row_max, exponent(logits_load(row + expert)));
    }
    row_max = reduce_max(row_max, thread);
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        row_sum += unnormalized(logits_load(row + expert), row_max);
    }
    row_sum = reduce_sum(row_sum, thread);
#endif
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let logit = logits_load(row + expert);
#if bias
        keys[expert] = sort_key({{ "unnormalized(logit, row_max) / row_sum" if SOFTMAX else "sigmoid(logit)" }} + bias_load(expert));
#else
        keys[expert] = sort_key(logit);
#endif
    }
    workgroupBarrier();

    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let key = keys[expert];
        var rank = 0u;
        for (var other = 0u; other < EXPERTS; other++) {
            // Adding 1 lets the lower index win a tie.
            rank += u32(keys[other] + i32(other < expert) > key);
        }
        if rank < TOP_K {
            experts_store(group * TOP_K + rank, i32(expert));
            chosen[rank] = logits_load(row + expert);
        }
    }
    workgroupBarrier();

#if RENORMALIZE
    // The sum over every expert cancels, and leaves one over the chosen.
    row_max = LOWEST;
    row_sum = 0.0;
    for (var k = 0u; k < TOP_K; k++) {
        row_max = max(row_max, exponent(chosen[k]));
    }
    for (var k = 0u; k < TOP_K; k++) {
        row_sum += unnormalized(chosen[k], row_max);
    }
#endif
    for (var k = thread; k < TOP_K; k += THREADS) {
        weights_store(group * TOP_K + k, {{ "unnormalized(chosen[k], row_max) / row_sum" if SOFTMAX or RENORMALIZE else "sigmoid(chosen[k])" }});
    }
}
