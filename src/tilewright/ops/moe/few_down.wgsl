// out[t] = residual[t] + scale * Σ_k weights[t, k] * down[e] · gated[t, k], for a few tokens.
//
// A workgroup takes four outputs of one token. Its threads lie along the token's routes, laid end to end, and each
// reads 16 bytes of four rows of `down` at a time. The sum is in a fixed order. The first launch has checked the experts.
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("sum4", "vec4f", "sum") }}

const QUADS = (HIDDEN + 3u) / 4u;
const CHUNKS = (INNER + 7u) / 8u;

fn run(group: u32, thread: u32) {
    let token = group / QUADS;
    let first = group % QUADS * 4u;
    var sums = vec4f();
    for (var chunk = thread; chunk < TOP_K * CHUNKS; chunk += THREADS) {
        let route = token * TOP_K + chunk / CHUNKS;
        let column = chunk % CHUNKS * 8u;
        let expert = u32(experts_load(route));
        if expert < EXPERTS {
            let inputs = gated_load8(route * INNER + column, INNER - column);
            sums += weights_load(route) * vec4f(
#for line in range(4)
                dot8(inputs, down_load8((expert * HIDDEN + min(first + {{ line }}u, HIDDEN - 1u)) * INNER + column, INNER - column)),
#endfor
            );
        }
    }
    let result = params.scale * sum4(sums, thread);
    if thread == 0u {
        let at = token * HIDDEN + first;
        out_store4(at, HIDDEN - first, result{{ " + residual_load4(at, HIDDEN - first)" if residual }});
    }
}
