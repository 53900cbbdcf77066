// gated[t, k] = activation(gate[e] · x[t]) * (up[e] · x[t]), as GEMVs, for a few tokens.
//
// A workgroup takes one route, and four rows each of its expert's gate and up. Its threads lie along K, 16 bytes
// each. A dropped route's result is left unwritten.
// With PARTS, the weight is quantised, and a thread takes a whole group of 32 values at a time.
#include "ops/activation/shaders/functions.wgsl"
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("sum4", "vec4f", "sum") }}
#if PARTS
#from "quant/shaders/dot.wgsl" import group_dot
{{ group_dot("gate_up", PARTS) }}
#endif

const QUADS = (INNER + 3u) / 4u;

fn run(group: u32, thread: u32) {
    let route = group / QUADS;
    let first = group % QUADS * 4u;
    let expert = experts_load(route);
    let is_kept = u32(expert) < EXPERTS;
    let row = route / TOP_K * HIDDEN;
#for n in range(4)
    let gate_row{{ n }} = u32(expert) * 2u * INNER + min(first + {{ n }}u, INNER - 1u);
#endfor
    var gate = vec4f();
    var up = vec4f();
    if is_kept {
#if PARTS
        for (var column = 32u * thread; column < HIDDEN; column += 32u * THREADS) {
            let at = row + column;
            let inputs = as_inputs(x_load8(at, 8u), x_load8(at + 8u, 8u), x_load8(at + 16u, 8u), x_load8(at + 24u, 8u));
#for n in range(4)
            gate[{{ n }}] += gate_up_dot(gate_row{{ n }}, column / 32u, inputs);
            up[{{ n }}] += gate_up_dot(gate_row{{ n }} + INNER, column / 32u, inputs);
#endfor
        }
#else
        for (var start = 8u * thread; start < HIDDEN; start += 8u * THREADS * UNROLL) {
#for step in range(UNROLL)
            if {{ "true" if HIDDEN % (8 * THREADS * UNROLL) == 0 else "start + %du < HIDDEN" % (8 * THREADS * step) }} {
                let column = start + {{ 8 * THREADS * step }}u;
                let inputs = x_load8(row + column, HIDDEN - column);
#for n in range(4)
                gate[{{ n }}] += dot8(inputs, gate_up_load8(gate_row{{ n }} * HIDDEN + column, HIDDEN - column));
                up[{{ n }}] += dot8(inputs, gate_up_load8(gate_row{{ n }} * HIDDEN + INNER * HIDDEN + column, HIDDEN - column));
#endfor
            }
#endfor
        }
#endif
    }
    gate = sum4(gate, thread);
    up = sum4(up, thread);
    if thread == 0u {
        if is_kept {
            gated_store4(route * INNER + first, INNER - first, activate4(gate) * up);
        } else if expert != -1 {
            flag_fault();
        }
    }
}
