// Tries every value of a threshold's next digit: the weight at or above each pivot, in each part of a row.
//
// A pivot is the `known_bits` of the threshold that earlier launches settled, then one value of a digit, then zeros.
// A thread keeps a sum for each, in vectors of four, so the row is read once a digit. There are no atomics, so sums
// have a fixed order.
//
// For top-k a token weighs 1. With BY_MASS, for top-p, it weighs exp(gap), or nothing if top-k dropped it.
#include "filters.wgsl"
#from "part.wgsl" import each_key
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("total", "vec4f", "sum") }}
#set QUADS = range(2 ** DIGIT_BITS // 4)

fn run(group: u32, thread: u32) {
    let row = group / PARTS;
    let by_count = threshold_by_count(row, thread);
#if BY_MASS
    let top = top_key(row, thread);
    let prefix = threshold_by_mass(row, thread);
#else
    let prefix = by_count;
#endif
#for quad in QUADS
    let digits{{ quad }} = vec4u(0u, 1u, 2u, 3u) + {{ 4 * quad }}u;
    let pivots{{ quad }} = vec4u(prefix) | ((digits{{ quad }} << vec4u(32u - DIGIT_BITS)) >> vec4u(params.known_bits));
    // Digit 0 needs no trial, so its slot sums every token.
    let bounds{{ quad }} = select(pivots{{ quad }}, vec4u(NAN_KEY), digits{{ quad }} == vec4u());
    var weights{{ quad }} = vec4f();
#endfor
#call each_key()
#if BY_MASS
    let weight = vec4f(select(0.0, exp(gap_of(key, top)), key >= by_count));
#else
    let weight = vec4f(1.0);
#endif
#for quad in QUADS
    weights{{ quad }} += select(vec4f(), weight, vec4u(key) >= bounds{{ quad }});
#endfor
#endcall

    let first = row * (PARTS + 1u) * DIGITS;
#for quad in QUADS
    weights{{ quad }} = total(weights{{ quad }}, thread);
    if thread == 0u {
        tallies_store4(first + group % PARTS * DIGITS + {{ 4 * quad }}u, 4u, bitcast<vec4u>(weights{{ quad }}));
        if group % PARTS == 0u {
            tallies_store4(first + PARTS * DIGITS + {{ 4 * quad }}u, 4u, pivots{{ quad }});
        }
    }
#endfor
}
