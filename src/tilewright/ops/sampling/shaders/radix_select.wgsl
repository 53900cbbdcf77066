// One digit of a radix select: the weight at or above each pivot, in each split of a row.
//
// A pivot is the `known_bits` of the threshold that earlier launches found, then one value of a digit, then zeros.
// A thread keeps a sum for each, in vectors of four, so the row is read once a digit. There are no atomics, so sums
// have a fixed order.
//
// For top-k a token weighs 1. With BY_MASS, for top-p, it weighs exp(gap), or nothing if top-k dropped it.
#include "filters.wgsl"
#from "split.wgsl" import each_key
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("workgroup_sum", "vec4f", "sum") }}
#set QUADS = range(2 ** RADIX_BITS // 4)

fn run(group: u32, thread: u32) {
    let row = group / SPLITS;
    let own = settings_of(row);
    if own.is_greedy || {{ "own.top_p >= 1.0" if BY_MASS else "own.top_k == 0.0" }} {
        return;
    }
    let by_count = threshold_by_count(row, thread, own);
#if BY_MASS
    let max_key = row_max_key(row, thread);
    let prefix = threshold_by_mass(row, thread, own);
#else
    let prefix = by_count;
#endif
#for quad in QUADS
    let digits{{ quad }} = vec4u(0u, 1u, 2u, 3u) + {{ 4 * quad }}u;
    let pivots{{ quad }} = vec4u(prefix) | ((digits{{ quad }} << vec4u(32u - RADIX_BITS)) >> vec4u(params.known_bits));
    // Digit 0 needs no test, so its bin sums every token.
    let bounds{{ quad }} = select(pivots{{ quad }}, vec4u(NAN_KEY), digits{{ quad }} == vec4u());
    var weights{{ quad }} = vec4f();
#endfor
#call each_key()
#if BY_MASS
    let weight = vec4f(select(0.0, exp(gap_of(key, max_key, own)), key >= by_count));
#else
    let weight = vec4f(1.0);
#endif
#for quad in QUADS
    weights{{ quad }} += select(vec4f(), weight, vec4u(key) >= bounds{{ quad }});
#endfor
#endcall

    let first = row * (SPLITS + 1u) * RADIX;
#for quad in QUADS
    weights{{ quad }} = workgroup_sum(weights{{ quad }}, thread);
    if thread == 0u {
        histograms_store4(first + group % SPLITS * RADIX + {{ 4 * quad }}u, 4u, bitcast<vec4u>(weights{{ quad }}));
        if group % SPLITS == 0u {
            histograms_store4(first + SPLITS * RADIX + {{ 4 * quad }}u, 4u, pivots{{ quad }});
        }
    }
#endfor
}
