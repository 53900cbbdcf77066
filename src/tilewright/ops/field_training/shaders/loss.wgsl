// The gradient of mean(|p − t|ⁿ / divisor), with the divisor held constant.
//
// A thread takes four elements at a time, and strides by the whole grid. Each workgroup leaves its share of the sum and
// its largest finite |gradient|, as bits, for fold.wgsl. With no `wanted`, `values` is a gradient already.
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("group_sum", "f32", "sum") }}
{{ workgroup_reduce("group_max", "u32", "max") }}

#if wanted
fn power(x: vec4f) -> vec4f {
    return select(abs(x), x * x, params.squared != 0u);
}

fn share_of(share: f32, x: vec4f) -> vec4f {
    if share == 0.0 {
        return vec4f();
    }
    return share * power(x);
}

// In bits, so that NaN stays NaN.
fn sign_of(x: vec4f) -> vec4f {
    let bits = bitcast<vec4u>(x);
    let size = bits & vec4u(0x7fffffffu);
    let unit = (bits & vec4u(0x80000000u)) | vec4u(0x3f800000u);
    return bitcast<vec4f>(select(unit, bits, (size == vec4u()) | (size > vec4u(0x7f800000u))));
}
#endif

fn run(group: u32, thread: u32) {
    var total = vec4f();
    var peak = vec4u();
    for (var four = group * THREADS + thread; four < (params.count + 3u) / 4u; four += params.groups * THREADS) {
        let at = 4u * four;
        let remaining = params.count - at;
        var slope = values_load4(at, remaining);
#if wanted
        let t = wanted_load4(at, remaining);
        let divisor = params.floor + share_of(params.of_prediction, slope) + share_of(params.of_target, t);
        let weight = params.inverse_count / divisor;
        let difference = slope - t;
        total += power(difference) * weight;
        slope = select(sign_of(difference), 2.0 * difference, params.squared != 0u) * weight;
        grad_store4(at, remaining, slope);
#endif
        let size = bitcast<vec4u>(slope) & vec4u(0x7fffffffu);
        peak = max(peak, select(vec4u(), size, size < vec4u(0x7f800000u)));
    }
    let sum = group_sum((total.x + total.y) + (total.z + total.w), thread);
    let largest = group_max(max(max(peak.x, peak.y), max(peak.z, peak.w)), thread);
    if thread == 0u {
        shares_store(2u * group, bitcast<u32>(sum));
        shares_store(2u * group + 1u, largest);
    }
}
