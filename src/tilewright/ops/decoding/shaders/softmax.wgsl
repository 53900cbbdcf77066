// What both of top_logprobs' shaders need. A split of a row leaves two words: its largest key, and its sum's bits.
#include "ops/sampling/shaders/keys.wgsl"
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("workgroup_sum", "vec2f", "sum") }}

const NAN_BITS = 0x7fc00000u;

// exp(logit - largest logit), or 0 unless both are finite. The bound keeps an overflow out of the exponential.
fn mass_of(key: u32, max_key: u32) -> f32 {
    if is_finite(key) && is_finite(max_key) {
        return exp(max(value_of(key) - value_of(max_key), -200.0));
    }
    return 0.0;
}
