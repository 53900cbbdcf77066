// gated[t, k] = activation(gate[e] · norm(x[t])) * (up[e] · norm(x[t])), as GEMVs, for a few tokens.
//
// A workgroup takes one route. Each TEAM of its threads takes four rows of that expert's gate or up, and lies along K:
// 16 bytes each, or with a quantised weight, a whole group of 32 values. A dropped route's result is left unwritten.
// Further workgroups do the same for the shared expert, and then one for each token finds that expert's weight.
//
// With `logits`, each workgroup first routes its token, which takes less than a launch would. A token's first stores them.
#include "limits.wgsl"
#include "gate.wgsl"
#if logits
#include "routing.wgsl"
#endif
#set SUMS = QUADS + NORMED
#include "ops/linear/shaders/partial_sums.wgsl"
#import "ops/linear/shaders/group_loop.wgsl" as groups with context
{{ groups.definitions(PARTS + SHARED_PARTS) }}

const SIDES = {{ 2 if GATED else 1 }}u;
const BLOCK = 4u * QUADS / SIDES;
const BLOCKS = (INNER + BLOCK - 1u) / BLOCK;
const SHARED_BLOCKS = max((SHARED_INNER + BLOCK - 1u) / BLOCK, 1u);

var<private> token: u32;
var<private> expert: u32;
// This team's first output, and 1 if it takes up.
var<private> team_first: u32;
var<private> side: u32;

fn eight_inputs(column: u32) -> Eight {
    let values = x_load8(token * HIDDEN + column, HIDDEN - column);
    return Eight({{ "mul8(values, gain_load8(column, HIDDEN - column) + splat8(params.weight_offset))" if gain else "values" }}, {{ "add_dot8(0.0, values, values)" if NORMED else "0.0" }});
}

#macro accumulate(weight, parts, inner)
#set name = "accumulate_" ~ weight
{# Gate and up of two formats are stacks of their own, and the second's rows count from `inner`. #}
fn {{ name }}_row(n: u32) -> u32 {
    return (expert * {{ "SIDES" if parts | length < 2 else "1u" }} + side) * {{ inner }}u + {{ "min(team_first + n, %du)" % (inner - 1) if inner % (4 * QUADS) else "team_first + n" }};
}

#if parts
fn {{ name }}_inputs(row: u32, column: u32) -> Eight {
    return eight_inputs(column);
}

fn {{ name }}_place(n: u32, group: u32) -> Place {
    return Place(select(2u, {{ "side" if parts | length > 1 else "0u" }}, expert < EXPERTS), {{ name }}_row(n), group, 1.0);
}

{{ groups.group_loop(name, parts, HIDDEN, "params.hidden") }}
#else
fn {{ name }}(thread: u32) {
    for (var start = thread % TEAM * 8u; start < HIDDEN && expert < EXPERTS; start += 8u * TEAM * UNROLL) {
#for step in range(UNROLL)
        if {{ "true" if HIDDEN % (8 * TEAM * UNROLL) == 0 else "start + %du < HIDDEN" % (8 * TEAM * step) }} {
            let column = start + {{ 8 * TEAM * step }}u;
            let inputs = eight_inputs(column);
            squares[0] += inputs.squares;
#for n in range(4)
            sums[0][{{ n }}] = add_dot8(sums[0][{{ n }}], inputs.values, {{ weight }}_load8({{ name }}_row({{ n }}u) * HIDDEN + column, HIDDEN - column));
#endfor
        }
#endfor
    }
}
#endif
#endmacro
{{ accumulate("gate_up", PARTS, INNER) }}
#if SHARED_INNER
{{ accumulate("shared_gate_up", SHARED_PARTS, SHARED_INNER) }}
#endif

fn run(group: u32, thread: u32) {
    let is_routed = SHARED_INNER == 0u || group < params.tokens * TOP_K * BLOCKS;
    let own_group = group - params.tokens * TOP_K * BLOCKS;
    let is_shared = !is_routed && own_group < params.tokens * SHARED_BLOCKS;
    let row = select(select(own_group - params.tokens * SHARED_BLOCKS, own_group / SHARED_BLOCKS, is_shared), group / BLOCKS, is_routed);
    let block = BLOCK * select(own_group % SHARED_BLOCKS, group % BLOCKS, is_routed);
    let team = thread / TEAM;
    token = select(row, row / TOP_K, is_routed);
    team_first = block + team / SIDES * 4u;
    side = team % SIDES;
    if is_routed {
#if logits
        route(row / TOP_K, thread, group % (TOP_K * BLOCKS) == 0u);
        expert = chosen_experts[row % TOP_K];
#else
        expert = u32(experts_load(row));
#endif
        accumulate_gate_up(thread);
#if SHARED_INNER
    } else if is_shared {
        accumulate_shared_gate_up(thread);
#endif
#if shared_gate
    } else if team == 0u {
        for (var column = 8u * thread; column < HIDDEN; column += 8u * TEAM) {
            let inputs = eight_inputs(column);
            squares[0] += inputs.squares;
            sums[0].x += dot8(inputs.values, shared_gate_load8(column, HIDDEN - column));
        }
#endif
    }
    set_partial(team, thread % TEAM, sums[0]);
    if NORMED && team == 0u {
        set_partial(QUADS, thread, vec4f(squares[0], 0.0, 0.0, 0.0));
    }
    add_up(0u, thread);
    if thread >= QUADS / SIDES {
        return;
    }
    let first = block + 4u * thread;
    let norm = {{ "inverseSqrt(total(QUADS).x / f32(HIDDEN) + params.eps)" if NORMED else "1.0" }};
    var gate = norm * total(SIDES * thread);
    var up = norm * total(SIDES * thread + SIDES - 1u);
    if expert >= EXPERTS {
        if i32(expert) != -1 {
            flag_fault();
        }
    } else if is_routed && first < INNER {
#if bias
        gate += bias_load4(expert * SIDES * INNER + first, INNER - first);
        up += bias_load4((expert * SIDES + SIDES - 1u) * INNER + first, INNER - first);
#endif
        gated_store4(row * INNER + first, INNER - first, apply_gate(gate, up));
#if SHARED_INNER
    } else if is_shared && first < SHARED_INNER {
        shared_gated_store4(row * SHARED_INNER + first, SHARED_INNER - first, apply_gate(gate, up));
#endif
#if shared_gate
    } else if !is_routed && !is_shared && thread == 0u {
        shared_weights_store(row, sigmoid(gate.x));
#endif
    }
}
