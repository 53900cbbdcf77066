// gated[t, k] = activation(gate[e] · norm(x[t])) * (up[e] · norm(x[t])), as GEMVs, for a few tokens.
//
// A workgroup takes one route, and four rows each of its expert's gate and up. Its threads lie along K, 16 bytes
// each, or with a quantised weight, a whole group of 32 values. A dropped route's result is left unwritten.
// Further workgroups do the same for the shared expert, and then one for each token finds that expert's weight.
#include "limits.wgsl"
#include "gate.wgsl"
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("sum4", "vec4f", "sum") }}
#if PARTS or SHARED_PARTS
#from "quant/shaders/dot.wgsl" import group_dot
{{ group_dot("either", PARTS + SHARED_PARTS) }}
#endif

const SIDES = {{ 2 if GATED else 1 }}u;
const QUADS = (INNER + 3u) / 4u;
const SHARED_QUADS = max((SHARED_INNER + 3u) / 4u, 1u);

var<private> gate: vec4f;
var<private> up: vec4f;
var<private> squares: f32;

fn eight_inputs(token: u32, column: u32) -> Floats8 {
    let values = x_load8(token * HIDDEN + column, HIDDEN - column);
    squares = add_dot8(squares, values, values);
    return {{ "mul8(values, gain_load8(column, HIDDEN - column) + splat8(params.weight_offset))" if gain else "values" }};
}

#macro accumulate(weight, parts, inner)
fn accumulate_{{ weight }}(token: u32, expert: u32, first: u32, thread: u32) {
#for n in range(4)
    let row{{ n }} = expert * {{ "SIDES * " if parts | length < 2 }}{{ inner }} + min(first + {{ n }}u, {{ inner }} - 1u);
#endfor
#set sides = [("gate", ""), ("up", " + " ~ inner)][:2 if GATED else 1]
#if parts
    for (var column = 32u * thread; column < HIDDEN; column += 32u * THREADS) {
        let inputs = as_inputs(eight_inputs(token, column), eight_inputs(token, column + 8u), eight_inputs(token, column + 16u), eight_inputs(token, column + 24u));
#for n in range(4)
#for side, offset in sides
#set part = parts[-loop.index0].name
        {{ side }}[{{ n }}] += {{ part }}_packed_dot({{ part }}_fetch(row{{ n }}{{ offset if parts | length == 1 }}, column / 32u), column / 32u, inputs);
#endfor
#endfor
    }
#else
    for (var start = 8u * thread; start < HIDDEN; start += 8u * THREADS * UNROLL) {
#for step in range(UNROLL)
        if {{ "true" if HIDDEN % (8 * THREADS * UNROLL) == 0 else "start + %du < HIDDEN" % (8 * THREADS * step) }} {
            let column = start + {{ 8 * THREADS * step }}u;
            let inputs = eight_inputs(token, column);
#for n in range(4)
#for side, offset in sides
            {{ side }}[{{ n }}] += dot8(inputs, {{ weight }}_load8((row{{ n }}{{ offset }}) * HIDDEN + column, HIDDEN - column));
#endfor
#endfor
        }
#endfor
    }
#endif
}
#endmacro
{{ accumulate("gate_up", PARTS, "INNER") }}
#if SHARED_INNER
{{ accumulate("shared_gate_up", SHARED_PARTS, "SHARED_INNER") }}
#endif

fn run(group: u32, thread: u32) {
    let is_routed = SHARED_INNER == 0u || group < params.tokens * TOP_K * QUADS;
    let own_group = group - params.tokens * TOP_K * QUADS;
    let is_shared = own_group < params.tokens * SHARED_QUADS;
    let row = select(select(own_group - params.tokens * SHARED_QUADS, own_group / SHARED_QUADS, is_shared), group / QUADS, is_routed);
    let first = 4u * select(own_group % SHARED_QUADS, group % QUADS, is_routed);
    var expert = 0u;
    if is_routed {
        expert = u32(experts_load(row));
        if expert < EXPERTS {
            accumulate_gate_up(row / TOP_K, expert, first, thread);
        }
#if SHARED_INNER
    } else if is_shared {
        accumulate_shared_gate_up(row, 0u, first, thread);
#endif
#if shared_gate
    } else {
        for (var column = 8u * thread; column < HIDDEN; column += 8u * THREADS) {
            gate.x += dot8(eight_inputs(row, column), shared_gate_load8(column, HIDDEN - column));
        }
#endif
    }
    let norm = {{ "inverseSqrt(sum4(vec4f(squares, 0.0, 0.0, 0.0), thread).x / f32(HIDDEN) + params.eps)" if NORMED else "1.0" }};
    gate = norm * sum4(gate, thread);
#if GATED
    up = norm * sum4(up, thread);
#endif
    if thread != 0u {
        return;
    }
    if expert >= EXPERTS {
        if i32(expert) != -1 {
            flag_fault();
        }
    } else if is_routed {
#if bias
        gate += bias_load4(expert * SIDES * INNER + first, INNER - first);
        up += bias_load4((expert * SIDES + SIDES - 1u) * INNER + first, INNER - first);
#endif
        gated_store4(row * INNER + first, INNER - first, apply_gate(gate, up));
#if SHARED_INNER
    } else if is_shared {
        shared_gated_store4(row * SHARED_INNER + first, SHARED_INNER - first, apply_gate(gate, up));
#endif
#if shared_gate
    } else {
        shared_weights_store(row, sigmoid(gate.x));
#endif
    }
}
