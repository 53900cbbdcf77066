// The gradient of mean(|p − t|ⁿ / divisor), with the divisor held constant.
//
// A grid-stride loop over vectors of four. Each workgroup leaves its partial sum and its largest finite |gradient|, as
// bits, for reduce_partials.slang. With no `targets`, `values` is a gradient already.
#include "reduce.slang"

float4 power(float4 x) { return params.squared != 0 ? x * x : abs(x); }
float4 divisor_term(float factor, float4 x) { return factor == 0 ? float4(0) : factor * power(x); }

void run(uint group, uint thread) {
    var acc = float4(0);
    var amax = uint4(0);
    for (uint quad = group * THREADS + thread; quad < (params.count + 3) / 4; quad += params.groups * THREADS) {
        let at = 4 * quad;
        let remaining = params.count - at;
        var gradient = values_load4(at, remaining);
#if targets
        let t = targets_load4(at, remaining);
        let divisor = params.floor + divisor_term(params.of_prediction, gradient) + divisor_term(params.of_target, t);
        let weight = params.inverse_count / divisor;
        let difference = gradient - t;
        let direction = select(difference > 0, float4(1), select(difference < 0, float4(-1), difference));
        acc += power(difference) * weight;
        gradient = (params.squared != 0 ? 2 * difference : direction) * weight;
        grad_store4(at, remaining, gradient);
#endif
        let size = asuint(gradient) & 0x7fffffffu;
        amax = max(amax, select(size < 0x7f800000u, size, uint4(0)));
    }
    let sum = workgroup_sum((acc.x + acc.y) + (acc.z + acc.w), thread);
    let largest = workgroup_max(asfloat(max(max(amax.x, amax.y), max(amax.z, amax.w))), thread);
    if (thread == 0) {
        partials_store(2 * group, asuint(sum));
        partials_store(2 * group + 1, asuint(largest));
    }
}
