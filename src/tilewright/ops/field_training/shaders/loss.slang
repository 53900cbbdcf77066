// The gradient of mean(|p − t|ⁿ / divisor), with the divisor held constant.
//
// A thread takes four elements at a time, and strides by the whole grid. Each workgroup leaves its share of the sum and
// its largest finite |gradient|, as bits, for fold.slang. With no `wanted`, `values` is a gradient already.
#include "reduce.slang"

float4 power(float4 x) { return params.squared != 0 ? x * x : abs(x); }
float4 share_of(float share, float4 x) { return share == 0 ? float4(0) : share * power(x); }

void run(uint group, uint thread) {
    var total = float4(0);
    var peak = uint4(0);
    for (uint four = group * THREADS + thread; four < (params.count + 3) / 4; four += params.groups * THREADS) {
        let at = 4 * four;
        let remaining = params.count - at;
        var slope = values_load4(at, remaining);
#if wanted
        let t = wanted_load4(at, remaining);
        let divisor = params.floor + share_of(params.of_prediction, slope) + share_of(params.of_target, t);
        let weight = params.inverse_count / divisor;
        let difference = slope - t;
        let direction = select(difference > 0, float4(1), select(difference < 0, float4(-1), difference));
        total += power(difference) * weight;
        slope = (params.squared != 0 ? 2 * difference : direction) * weight;
        grad_store4(at, remaining, slope);
#endif
        let size = asuint(slope) & 0x7fffffffu;
        peak = max(peak, select(size < 0x7f800000u, size, uint4(0)));
    }
    let sum = workgroup_sum((total.x + total.y) + (total.z + total.w), thread);
    let largest = workgroup_max(asfloat(max(max(peak.x, peak.y), max(peak.z, peak.w))), thread);
    if (thread == 0) {
        shares_store(2 * group, asuint(sum));
        shares_store(2 * group + 1, asuint(largest));
    }
}
