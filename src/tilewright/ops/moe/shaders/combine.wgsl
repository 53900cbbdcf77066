// out[t] = residual[t] + scale * Σ_k weights[t, k] * rows[slots[t, k]], in k order
//
// A thread owns eight columns of one token. It loads UNROLL rows before it uses any, with no branch between the
// loads: a route that is skipped reads row 0, and its term is then replaced. Every byte moves once.
// A bad slot makes its token NaN. `moe` also adds its experts' biases here, and its shared expert.
#include "limits.wgsl"
#include "nan.wgsl"

const CHUNKS = max((WIDTH + 7u) / 8u, 1u);

// Not a multiplication by 0, which would keep a NaN.
fn or_zero(term: Floats8, is_kept: bool) -> Floats8 {
    return Floats8(select(vec4f(), term[0], is_kept), select(vec4f(), term[1], is_kept));
}

fn run(group: u32, thread: u32) {
    let token = (group * THREADS + thread) / CHUNKS;
    let column = (group * THREADS + thread) % CHUNKS * 8u;
    if token >= params.token_count {
        return;
    }
    let remaining = WIDTH - column;
#if shared_rows
    var acc = {{ "shared_weights_load(token) * " if shared_weights }}shared_rows_load8(token * WIDTH + column, remaining);
#else
    var acc = Floats8();
#endif
    var is_bad = false;
    for (var first = 0u; first < TOP_K; first += UNROLL) {
#for step in range(UNROLL)
        let route{{ step }} = token * TOP_K + min(first + {{ step }}u, max(TOP_K, 1u) - 1u);
        let slot{{ step }} = select(-1, slots_load(route{{ step }}), first + {{ step }}u < TOP_K);
        let is_kept{{ step }} = u32(slot{{ step }}) < params.row_count;
        is_bad |= !is_kept{{ step }} & (slot{{ step }} != -1);
#endfor
#if rows
#for step in range(UNROLL)
        var row{{ step }} = rows_load8(select(0u, u32(slot{{ step }}), is_kept{{ step }}) * WIDTH + column, remaining);
#if bias
        row{{ step }} += bias_load8(select(0u, u32(experts_load(route{{ step }})), is_kept{{ step }}) * WIDTH + column, remaining);
#endif
#endfor
#for step in range(UNROLL)
        acc += or_zero(weights_load(route{{ step }}) * row{{ step }}, is_kept{{ step }});
#endfor
#endif
    }
#if WIDTH
    let result = acc * params.scale{{ " + residual_load8(token * WIDTH + column, remaining)" if residual }};
    out_store8(token * WIDTH + column, remaining, Floats8(nan_if(is_bad, result[0]), nan_if(is_bad, result[1])));
#endif
#if FLAGS_FAULT
    if is_bad {
        flag_fault();
    }
#endif
}
