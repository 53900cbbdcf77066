// y = epilogue(norm(x) · weightᵀ) as a GEMV, for a few rows, where the time goes in reading the weight.
//
// A workgroup takes BLOCK_M rows of x and QUADS × 4 rows of the weight. Its threads lie along K, 16 bytes each, and issue
// the loads of UNROLL steps at a time.
#include "limits.wgsl"
#include "gemv_reduce.wgsl"
#set BLOCK_N = 4 * QUADS
#set is_ragged = K % (8 * THREADS * UNROLL) != 0

fn run(group: u32, thread: u32) {
    let origin = origin_of(group);
    let first_row = origin.x;
    let column = origin.y;
#for n in range(BLOCK_N)
    let weight_start{{ n }} = K * quad_row(column, {{ n // 4 }}u, {{ n % 4 }}u);
#endfor
#for row in range(BLOCK_M)
    let row{{ row }} = K * min(first_row + {{ row }}u, params.rows - 1u);
    var acc{{ row }} = array<vec4f, ROW_SUMS>();
#endfor
    for (var start = 8u * thread; start < K; start += 8u * THREADS * UNROLL) {
#for step in range(UNROLL)
        let k{{ step }} = start + {{ 8 * THREADS * step }}u;
        // A step past the end loads the first again, and is dropped.
        let at{{ step }} = {{ "select(start, k%d, k%d < K)" % (step, step) if is_ragged else "k%d" % step }};
#for n in range(BLOCK_N)
        let weights{{ step }}_{{ n }} = weight_fetch8(weight_start{{ n }} + at{{ step }}, K - at{{ step }});
#endfor
#for row in range(BLOCK_M)
        let inputs{{ step }}_{{ row }} = x_fetch8(row{{ row }} + at{{ step }}, K - at{{ step }});
#endfor
#if gain
        let gains{{ step }} = gain_fetch8(at{{ step }}, K - at{{ step }});
#endif
#endfor
#for step in range(UNROLL)
        if {{ "k%d < K" % step if is_ragged and step else "true" }} {
#for row in range(BLOCK_M)
            var inputs{{ row }} = x_decode8(inputs{{ step }}_{{ row }});
#if NORMED
            acc{{ row }}[QUADS].x = add_dot8(acc{{ row }}[QUADS].x, inputs{{ row }}, inputs{{ row }});
#endif
#if gain
            inputs{{ row }} = with_gains(inputs{{ row }}, gain_decode8(gains{{ step }}));
#endif
#endfor
#for n in range(BLOCK_N)
            let weights{{ n }} = weight_decode8(weights{{ step }}_{{ n }});
#for row in range(BLOCK_M)
#set sum = "acc%d[%d][%d]" % (row, n // 4, n % 4)
            {{ sum }} = add_dot8({{ sum }}, inputs{{ row }}, weights{{ n }});
#endfor
#endfor
        }
#endfor
    }
#for row in range(BLOCK_M)
#for quad in range(QUADS + NORMED)
    set_partial({{ row }}u * ROW_SUMS + {{ quad }}u, thread, acc{{ row }}[{{ quad }}]);
#endfor
#endfor
    add_up(0u, thread);
    store_totals(first_row, column, thread);
}
