// Folds the shares of loss.slang in a fixed order, in one workgroup: the loss, and the power of two that brings the
// largest |gradient| just below 2^SCALED_BITS.
#include "reduce.slang"

void run(uint group, uint thread) {
    float total = 0;
    uint peak = 0;
    for (uint share = thread; share < params.count; share += THREADS) {
        total += asfloat(shares_load(2 * share));
        peak = max(peak, shares_load(2 * share + 1));
    }
    total = workgroup_sum(total, thread);
    peak = asuint(workgroup_max(asfloat(peak), thread));
    if (thread == 0) {
#if mean
        mean_store(0, total);
#endif
        let exponent = min(SCALED_BITS + 253u - (peak >> 23), LARGEST_SCALE_BITS + 127u);
        scale_store(0, asfloat((peak == 0 ? 127u : exponent) << 23));
    }
}
