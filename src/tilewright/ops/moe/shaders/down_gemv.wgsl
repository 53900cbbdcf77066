// out[t] = residual[t] + scale * Σ_k weights[t, k] * (down[e] · gated[t, k] + bias[e]), as GEMVs, for a few tokens.
//
// A workgroup takes four outputs of one token. Its threads lie along the token's routes and then its shared expert,
// laid end to end. Each reads 16 bytes of four rows at a time, or with a quantised weight, whole groups of 32 values.
// The sum is in a fixed order. A bad expert makes its token NaN.
#include "limits.wgsl"
#include "nan.wgsl"
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("sum4", "vec4f", "sum") }}
#if PARTS or SHARED_PARTS
#from "quant/shaders/dot.wgsl" import group_dot
{{ group_dot("either", PARTS + SHARED_PARTS) }}
#endif

const QUADS = (HIDDEN + 3u) / 4u;
const CHUNKS = {{ "INNER / 32u" if PARTS else "(INNER + 7u) / 8u" }};
const SHARED_CHUNKS = {{ "SHARED_INNER / 32u" if SHARED_PARTS else "(SHARED_INNER + 7u) / 8u" }};

#macro multiply(weight, parts, vectors, inner)
fn multiply_{{ weight }}(vector: u32, expert: u32, first: u32, chunk: u32) -> vec4f {
    let column = chunk * {{ 32 if parts else 8 }}u;
    let at = vector * {{ inner }} + column;
#if parts
    let inputs = as_inputs({{ vectors }}_load8(at, 8u), {{ vectors }}_load8(at + 8u, 8u), {{ vectors }}_load8(at + 16u, 8u), {{ vectors }}_load8(at + 24u, 8u));
#else
    let inputs = {{ vectors }}_load8(at, {{ inner }} - column);
#endif
    return vec4f(
#for n in range(4)
#set row = "expert * HIDDEN + min(first + %du, HIDDEN - 1u)" % n
#if parts
        {{ parts[0].name }}_packed_dot({{ parts[0].name }}_fetch({{ row }}, chunk), chunk, inputs),
#else
        dot8(inputs, {{ weight }}_load8(({{ row }}) * {{ inner }} + column, {{ inner }} - column)),
#endif
#endfor
    );
}
#endmacro
{{ multiply("down", PARTS, "gated", "INNER") }}
#if SHARED_INNER
{{ multiply("shared_down", SHARED_PARTS, "shared_gated", "SHARED_INNER") }}
#endif

fn run(group: u32, thread: u32) {
    let token = group / QUADS;
    let first = group % QUADS * 4u;
    var acc = vec4f();
    var is_bad = false;
    var chunk = thread;
    for (; chunk < TOP_K * CHUNKS; chunk += THREADS) {
        let route = token * TOP_K + chunk / CHUNKS;
        let expert = u32(experts_load(route));
        is_bad |= expert + 1u > EXPERTS;
        if expert < EXPERTS {
            var term = multiply_down(route, expert, first, chunk % CHUNKS);
#if bias
            term += select(vec4f(), bias_load4(expert * HIDDEN + first, HIDDEN - first), chunk % CHUNKS == 0u);
#endif
            acc += weights_load(route) * term;
        }
    }
#if SHARED_INNER
    for (chunk -= TOP_K * CHUNKS; chunk < SHARED_CHUNKS; chunk += THREADS) {
        acc += {{ "shared_weights_load(token) * " if shared_weights }}multiply_shared_down(token, 0u, first, chunk);
    }
#endif
    let result = params.scale * sum4(nan_if(is_bad, acc), thread);
    if thread == 0u {
        let at = token * HIDDEN + first;
        out_store4(at, HIDDEN - first, result{{ " + residual_load4(at, HIDDEN - first)" if residual }});
    }
}
