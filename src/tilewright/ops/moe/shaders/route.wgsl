// experts = the TOP_K of score(logits) + bias;  weights = their scores, divided by their sum if RENORMALIZE
//
// A workgroup owns a token. An expert's rank is the number of experts that beat it, so all ranks are found at once,
// and are distinct. They are counted on integer keys, in which NaN and the infinities are ordered like other values.
#include "math.wgsl"
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("largest", "f32", "max") }}
{{ workgroup_reduce("total", "f32", "sum") }}
#set SOFTMAX = SCORE == "softmax"

var<workgroup> keys: array<i32, EXPERTS>;
var<workgroup> chosen: array<f32, TOP_K>;

// NaN ranks with -inf.
fn ordered_key(merit: f32) -> i32 {
    let bits = bitcast<i32>(merit);
    let magnitude = bits & 0x7fffffff;
    return select(select(magnitude, -magnitude, bits < 0), -0x7f800000, is_nan(merit));
}

// A score is exp(exponent) * factor, up to a divisor. In this form, shares survive where every sigmoid is 0.
fn exponent(logit: f32) -> f32 {
    return select({{ "logit" if SOFTMAX else "min(logit, 0.0)" }}, LOWEST, bitcast<u32>(logit) == NEGATIVE_INFINITY_BITS);
}

fn share(logit: f32, top: f32) -> f32 {
    return select(exp(exponent(logit) - top){{ " * sigmoid(abs(logit))" if not SOFTMAX }}, logit, is_nan(logit));
}

fn run(group: u32, thread: u32) {
    let row = group * EXPERTS;
    var top = LOWEST;
    var divisor = 0.0;
#if SOFTMAX and (bias or not RENORMALIZE)
    // Only these cases need the softmax over every expert. Without a bias, the logits rank as the scores do.
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        top = max(top, exponent(logits_load(row + expert)));
    }
    top = largest(top, thread);
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        divisor += share(logits_load(row + expert), top);
    }
    divisor = total(divisor, thread);
#endif
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let logit = logits_load(row + expert);
#if bias
        keys[expert] = ordered_key({{ "share(logit, top) / divisor" if SOFTMAX else "sigmoid(logit)" }} + bias_load(expert));
#else
        keys[expert] = ordered_key(logit);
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
    // The divisor over every expert cancels, and leaves one over the chosen.
    top = LOWEST;
    divisor = 0.0;
    for (var k = 0u; k < TOP_K; k++) {
        top = max(top, exponent(chosen[k]));
    }
    for (var k = 0u; k < TOP_K; k++) {
        divisor += share(chosen[k], top);
    }
#endif
    for (var k = thread; k < TOP_K; k += THREADS) {
        weights_store(group * TOP_K + k, {{ "share(chosen[k], top) / divisor" if SOFTMAX or RENORMALIZE else "sigmoid(chosen[k])" }});
    }
}
