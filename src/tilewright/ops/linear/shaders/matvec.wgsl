// y = epilogue(norm(x) · weightᵀ), for a few rows, where the time goes in reading the weight.
//
// A workgroup takes X_ROWS rows of x and QUADS × 4 rows of the weight, which its threads read side by side, 16 bytes
// each, UNROLL steps at a time.
#include "sums.wgsl"
#set LINES = 4 * QUADS
#set is_ragged = DEPTH % (8 * THREADS * UNROLL) != 0

fn run(group: u32, thread: u32) {
    let corner = corner_of(group);
    let first_row = corner.x;
    let column = corner.y;
#for line in range(LINES)
    let line{{ line }} = DEPTH * line_row(column, {{ line // 4 }}u, {{ line % 4 }}u);
#endfor
#for row in range(X_ROWS)
    let row{{ row }} = DEPTH * min(first_row + {{ row }}u, params.rows - 1u);
    var sums{{ row }} = array<vec4f, ROW_SUMS>();
#endfor
    for (var start = 8u * thread; start < DEPTH; start += 8u * THREADS * UNROLL) {
#for step in range(UNROLL)
        let k{{ step }} = start + {{ 8 * THREADS * step }}u;
        // A step past the end loads the first again, and is dropped.
        let at{{ step }} = {{ "select(start, k%d, k%d < DEPTH)" % (step, step) if is_ragged else "k%d" % step }};
#for line in range(LINES)
        let weights{{ step }}_{{ line }} = weight_fetch8(line{{ line }} + at{{ step }}, DEPTH - at{{ step }});
#endfor
#for row in range(X_ROWS)
        let inputs{{ step }}_{{ row }} = x_fetch8(row{{ row }} + at{{ step }}, DEPTH - at{{ step }});
#endfor
#if gain
        let gains{{ step }} = gain_fetch8(at{{ step }}, DEPTH - at{{ step }});
#endif
#endfor
#for step in range(UNROLL)
        if {{ "k%d < DEPTH" % step if is_ragged and step else "true" }} {
#for row in range(X_ROWS)
            var inputs{{ row }} = x_decode8(inputs{{ step }}_{{ row }});
#if NORMED
            sums{{ row }}[QUADS].x = add_dot8(sums{{ row }}[QUADS].x, inputs{{ row }}, inputs{{ row }});
#endif
#if gain
            inputs{{ row }} = with_gains(inputs{{ row }}, gain_decode8(gains{{ step }}));
#endif
#endfor
#for line in range(LINES)
            let weights{{ line }} = weight_decode8(weights{{ step }}_{{ line }});
#for row in range(X_ROWS)
#set sum = "sums%d[%d][%d]" % (row, line // 4, line % 4)
            {{ sum }} = add_dot8({{ sum }}, inputs{{ row }}, weights{{ line }});
#endfor
#endfor
        }
#endfor
    }
#for row in range(X_ROWS)
#for quad in range(QUADS + NORMED)
    set_partial({{ row }}u * ROW_SUMS + {{ quad }}u, thread, sums{{ row }}[{{ quad }}]);
#endfor
#endfor
    finish_sums(first_row, column, thread);
}
