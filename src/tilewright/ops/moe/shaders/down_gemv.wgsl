// out[t] = residual[t] + scale * Σ_k weights[t, k] * down[e] · gated[t, k], as GEMVs, for a few tokens.
//
// A workgroup takes four outputs of one token. Its threads lie along the token's routes, laid end to end, and each
// reads 16 bytes of four rows of `down` at a time. The sum is in a fixed order. A bad expert makes its token NaN.
// With PARTS, the weight is quantised, and a thread takes a whole group of 32 values at a time.
#include "nan.wgsl"
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("sum4", "vec4f", "sum") }}
#if PARTS
#from "quant/shaders/dot.wgsl" import group_dot
{{ group_dot("down", PARTS) }}
#endif

const QUADS = (HIDDEN + 3u) / 4u;
const CHUNK = {{ 32 if PARTS else 8 }}u;
const CHUNKS = (INNER + CHUNK - 1u) / CHUNK;

fn run(group: u32, thread: u32) {
    let token = group / QUADS;
    let first = group % QUADS * 4u;
    var acc = vec4f();
    var is_bad = false;
    for (var chunk = thread; chunk < TOP_K * CHUNKS; chunk += THREADS) {
        let route = token * TOP_K + chunk / CHUNKS;
        let column = chunk % CHUNKS * CHUNK;
        let expert = u32(experts_load(route));
        is_bad |= expert + 1u > EXPERTS;
        if expert < EXPERTS {
            let at = route * INNER + column;
#if PARTS
            let inputs = as_inputs(gated_load8(at, 8u), gated_load8(at + 8u, 8u), gated_load8(at + 16u, 8u), gated_load8(at + 24u, 8u));
#else
            let inputs = gated_load8(at, INNER - column);
#endif
            acc += weights_load(route) * vec4f(
#for n in range(4)
#set down_row = "expert * HIDDEN + min(first + %du, HIDDEN - 1u)" % n
#if PARTS
                down_dot({{ down_row }}, column / 32u, inputs),
#else
                dot8(inputs, down_load8(({{ down_row }}) * INNER + column, INNER - column)),
#endif
#endfor
            );
        }
    }
    let result = params.scale * sum4(nan_if(is_bad, acc), thread);
    if thread == 0u {
        let at = token * HIDDEN + first;
        out_store4(at, HIDDEN - first, result{{ " + residual_load4(at, HIDDEN - first)" if residual }});
    }
}
