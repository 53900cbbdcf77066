// Reduces the partial results of loss.wgsl in a fixed order, in one workgroup: the loss, and the power of two that
// brings the largest |gradient| just below 2^SCALED_BITS.
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("group_sum", "f32", "sum") }}
{{ workgroup_reduce("group_max", "u32", "max") }}

fn run(group: u32, thread: u32) {
    var total = 0.0;
    var amax = 0u;
    for (var part = thread; part < params.count; part += THREADS) {
        total += bitcast<f32>(partials_load(2u * part));
        amax = max(amax, partials_load(2u * part + 1u));
    }
    total = group_sum(total, thread);
    amax = group_max(amax, thread);
    if thread == 0u {
#if mean
        mean_store(0u, total);
#endif
        let exponent = min(SCALED_BITS + 253u - (amax >> 23u), LARGEST_SCALE_BITS + 127u);
        scale_store(0u, bitcast<f32>(select(exponent, 127u, amax == 0u) << 23u));
    }
}
