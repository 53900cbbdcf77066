// The gradient of mean(|p − t|ⁿ / divisor), with the divisor held constant.
//
// A grid-stride loop over vectors of four. Each workgroup leaves its partial sum and its largest finite |gradient|, as
// bits, for reduce_partials.wgsl. With no `targets`, `values` is a gradient already.
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("group_sum", "f32", "sum") }}
{{ workgroup_reduce("group_max", "u32", "max") }}

#if targets
fn power(x: vec4f) -> vec4f {
    return select(abs(x), x * x, params.squared != 0u);
}

fn divisor_term(factor: f32, x: vec4f) -> vec4f {
    if factor == 0.0 {
        return vec4f();
    }
    return factor * power(x);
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
    var acc = vec4f();
    var amax = vec4u();
    for (var quad = group * THREADS + thread; quad < (params.count + 3u) / 4u; quad += params.groups * THREADS) {
        let at = 4u * quad;
        let remaining = params.count - at;
        var gradient = values_load4(at, remaining);
#if targets
        let t = targets_load4(at, remaining);
        let divisor = params.floor + divisor_term(params.of_prediction, gradient) + divisor_term(params.of_target, t);
        let weight = params.inverse_count / divisor;
        let difference = gradient - t;
        acc += power(difference) * weight;
        gradient = select(sign_of(difference), 2.0 * difference, params.squared != 0u) * weight;
        grad_store4(at, remaining, gradient);
#endif
        let size = bitcast<vec4u>(gradient) & vec4u(0x7fffffffu);
        amax = max(amax, select(vec4u(), size, size < vec4u(0x7f800000u)));
    }
    let sum = group_sum((acc.x + acc.y) + (acc.z + acc.w), thread);
    let largest = group_max(max(max(amax.x, amax.y), max(amax.z, amax.w)), thread);
    if thread == 0u {
        partials_store(2u * group, bitcast<u32>(sum));
        partials_store(2u * group + 1u, largest);
    }
}
