// out[t] = residual[t] + scale * Σ_k weights[t, k] * (down[e] · gated[t, k] + bias[e]), as GEMVs, for a few tokens.
//
// A workgroup takes one token, and each TEAM of its threads four outputs. A team lies along the token's routes, laid end
// to end, and then along its shared expert: 16 bytes of each row a thread, or with a quantised weight, a whole group.
// The sum is in a fixed order. A bad expert makes its token NaN.
#include "limits.wgsl"
#include "nan.wgsl"
#set SUMS = QUADS
#include "ops/linear/shaders/partial_sums.wgsl"
#import "ops/linear/shaders/group_loop.wgsl" as groups with context
{{ groups.definitions(PARTS + SHARED_PARTS) }}

const BLOCKS = (HIDDEN + 4u * QUADS - 1u) / (4u * QUADS);

var<private> token: u32;
var<private> team_first: u32;

fn weight_row(expert: u32, n: u32) -> u32 {
    return expert * HIDDEN + {{ "min(team_first + n, HIDDEN - 1u)" if HIDDEN % (4 * QUADS) else "team_first + n" }};
}

{# A token has `count` vectors of `inner` values. `expert` and `share` may name one's index, `vector`. #}
#macro accumulate(weight, parts, vectors, count, inner, expert, share)
#set name = "accumulate_" ~ weight
#if parts
fn {{ name }}_inputs(row: u32, k: u32) -> Eight {
    return Eight({{ vectors }}_load8(token * {{ count * inner }}u + k, 8u), 0.0);
}

fn {{ name }}_place(n: u32, group: u32) -> Place {
    let vector = token * {{ count }}u + group / {{ inner // 32 }}u;
    let expert = {{ expert }};
    return Place(u32(expert >= EXPERTS), weight_row(expert, n), group % {{ inner // 32 }}u, {{ share }});
}

{{ groups.group_loop(name, parts, count * inner, "params.%s_k" % weight) }}
#else
#set chunks = (inner + 7) // 8
fn {{ name }}(thread: u32) {
    for (var chunk = thread % TEAM; chunk < {{ count * chunks }}u; chunk += TEAM) {
        let vector = token * {{ count }}u + chunk / {{ chunks }}u;
        let column = chunk % {{ chunks }}u * 8u;
        let expert = {{ expert }};
        if expert < EXPERTS {
            let inputs = {{ vectors }}_load8(vector * {{ inner }}u + column, {{ inner }}u - column);
            sums[0] += {{ share }} * vec4f(
#for n in range(4)
                dot8(inputs, {{ weight }}_load8(weight_row(expert, {{ n }}u) * {{ inner }}u + column, {{ inner }}u - column)),
#endfor
            );
        }
    }
}
#endif
#endmacro
{{ accumulate("down", PARTS, "gated", TOP_K, INNER, "u32(experts_load(vector))", "weights_load(vector)") }}
#if SHARED_INNER
{{ accumulate("shared_down", SHARED_PARTS, "shared_gated", 1, SHARED_INNER, "0u", "shared_weights_load(vector)" if shared_weights else "1.0") }}
#endif

fn run(group: u32, thread: u32) {
    let block = group % BLOCKS * 4u * QUADS;
    token = group / BLOCKS;
    team_first = block + thread / TEAM * 4u;
    accumulate_down(thread);
#if SHARED_INNER
    accumulate_shared_down(thread);
#endif
    var is_bad = false;
    for (var k = thread % TEAM; k < TOP_K; k += TEAM) {
        let expert = u32(experts_load(token * TOP_K + k));
        is_bad |= expert + 1u > EXPERTS;
#if bias
        if expert < EXPERTS && team_first < HIDDEN {
            sums[0] += weights_load(token * TOP_K + k) * bias_load4(expert * HIDDEN + team_first, HIDDEN - team_first);
        }
#endif
    }
    set_partial(thread / TEAM, thread % TEAM, nan_if(is_bad, sums[0]));
    add_up(0u, thread);
    let first = block + 4u * thread;
    if thread < QUADS && first < HIDDEN {
        let at = token * HIDDEN + first;
        out_store4(at, HIDDEN - first, params.scale * total(thread){{ " + residual_load4(at, HIDDEN - first)" if residual }});
    }
}
