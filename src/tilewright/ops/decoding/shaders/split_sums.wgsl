// The largest key in each split of a row, and the sum of exponentials relative to it, which a NaN makes NaN.
//
// A split is a few kilobytes, so its second reading comes from the cache.
#include "softmax.wgsl"
#from "ops/sampling/shaders/split.wgsl" import each_key

fn largest_key(group: u32, thread: u32) -> u32 {
    var own = NAN_KEY;
#call each_key()
    own = max(own, key);
#endcall
    return largest(own, thread);
}

fn run(group: u32, thread: u32) {
    let max_key = largest_key(group, thread);
    // The mass, and the count of NaNs.
    var sums = vec2f();
#call each_key()
    sums += vec2f(mass_of(key, max_key), f32(key == NAN_KEY));
#endcall
    sums = workgroup_sum(sums, thread);
    if thread == 0u {
        splits_store(2u * group, max_key);
        splits_store(2u * group + 1u, select(bitcast<u32>(sums.x), NAN_BITS, sums.y > 0.0));
    }
}
