// Reductions over a workgroup. Every thread calls them, and each gets the result. The order of a sum is fixed.
// They take THREADS to be a power of two, and assume nothing about subgroups.

groupshared float reduced[THREADS];

#for name, combined in (("sum", "a + b"), ("max", "max(a, b)"))
float workgroup_{{ name }}(float value, uint thread) {
    GroupMemoryBarrierWithGroupSync();
    reduced[thread] = value;
    for (uint gap = THREADS / 2; gap > 0; gap /= 2) {
        GroupMemoryBarrierWithGroupSync();
        if (thread < gap) {
            let a = reduced[thread];
            let b = reduced[thread + gap];
            reduced[thread] = {{ combined }};
        }
    }
    GroupMemoryBarrierWithGroupSync();
    return reduced[0];
}

#endfor
