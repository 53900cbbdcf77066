// y = epilogue(norm(x) · weightᵀ) as a GEMV, for a few rows and a quantised weight.
#include "limits.wgsl"
#include "gemv_reduce.wgsl"
#import "group_loop.wgsl" as groups with context
{{ groups.definitions(PARTS) }}
{{ groups.group_loop("accumulate", PARTS, K, "params.k") }}

var<private> origin: vec2u;
var<private> team: u32;

fn accumulate_inputs(row: u32, k: u32) -> Eight {
    let values = x_load8({{ "min(origin.x + row, params.rows - 1u)" if BLOCK_M > 1 else "origin.x" }} * K + k, 8u);
    return Eight({{ "with_gains(values, gain_load8(k, 8u))" if gain else "values" }}, {{ "add_dot8(0.0, values, values)" if NORMED else "0.0" }});
}

fn accumulate_place(n: u32, group: u32) -> Place {
    let row = quad_row(origin.y, team, n);
    return Place(0u{% for part in PARTS[1:] %} + u32(row >= {{ part.first_row }}u){% endfor %}, row, group, 1.0);
}

fn run(group: u32, thread: u32) {
    origin = origin_of(group);
    team = thread / TEAM;
    accumulate(thread);
#for row in range(BLOCK_M)
    set_partial(team, thread % TEAM, sums[{{ row }}]);
    if NORMED && team == 0u {
        set_partial(QUADS, thread, vec4f(squares[{{ row }}], 0.0, 0.0, 0.0));
    }
    add_up({{ row }}u, thread);
#endfor
    store_totals(origin.x, origin.y, thread);
}
