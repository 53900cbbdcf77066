// Reduces the partial results of loss.slang in a fixed order, in one workgroup: the loss, and the power of two that
// brings the largest |gradient| just below 2^SCALED_BITS.
#include "reduce.slang"

void run(uint group, uint thread) {
    float total = 0;
    uint amax = 0;
    for (uint part = thread; part < params.count; part += THREADS) {
        total += asfloat(partials_load(2 * part));
        amax = max(amax, partials_load(2 * part + 1));
    }
    total = workgroup_sum(total, thread);
    amax = asuint(workgroup_max(asfloat(amax), thread));
    if (thread == 0) {
#if mean
        mean_store(0, total);
#endif
        let exponent = min(SCALED_BITS + 253u - (amax >> 23), LARGEST_SCALE_BITS + 127u);
        scale_store(0, asfloat((amax == 0 ? 127u : exponent) << 23));
    }
}
