// y = epilogue(norm(x) · weightᵀ), for a few rows, where the time goes in reading the weight.
//
// A workgroup takes X_ROWS rows of x and QUADS × 4 rows of the weight, which its threads read side by side, 16 bytes
// each. The norm's divisor is the same for a whole row, so it is found on the way and applied to the sums.
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("sum4", "vec4f", "sum") }}
{{ workgroup_reduce("sum1", "f32", "sum") }}
#include "epilogue.wgsl"

fn run(group: u32, thread: u32) {
    // Rows of x vary fastest, so that they share the weight in cache.
    let row_blocks = (params.rows + X_ROWS - 1u) / X_ROWS;
    let first_row = group % row_blocks * X_ROWS;
    let column = group / row_blocks * GROUP_OUTPUTS;
#for line in range(4 * QUADS)
    let line{{ line }} = DEPTH * weight_row(column + {{ line % GROUP_OUTPUTS }}u, {{ (line >= GROUP_OUTPUTS) | lower }});
#endfor
#for row in range(X_ROWS)
    let row{{ row }} = DEPTH * min(first_row + {{ row }}u, params.rows - 1u);
    var sums{{ row }} = Floats8();
    var squares{{ row }} = 0.0;
#endfor
    for (var start = 8u * thread; start < DEPTH; start += 8u * THREADS * UNROLL) {
#for step in range(UNROLL)
        if {{ "true" if DEPTH % (8 * THREADS * UNROLL) == 0 else "start + %du < DEPTH" % (8 * THREADS * step) }} {
            let k = start + {{ 8 * THREADS * step }}u;
#for row in range(X_ROWS)
            var inputs{{ row }} = x_load8(row{{ row }} + k, DEPTH - k);
            squares{{ row }} += dot8(inputs{{ row }}, inputs{{ row }});
#if gain
            inputs{{ row }} = mul8(inputs{{ row }}, gain_load8(k, DEPTH - k) + splat8(params.weight_offset));
#endif
#endfor
#for line in range(4 * QUADS)
            let weights{{ line }} = weight_load8(line{{ line }} + k, DEPTH - k);
#for row in range(X_ROWS)
            sums{{ row }}[{{ line // 4 }}][{{ line % 4 }}] += dot8(inputs{{ row }}, weights{{ line }});
#endfor
#endfor
        }
#endfor
    }
#for row in range(X_ROWS)
#for quad in range(QUADS)
    sums{{ row }}[{{ quad }}] = sum4(sums{{ row }}[{{ quad }}], thread);
#endfor
#if NORMED
    sums{{ row }} *= inverseSqrt(sum1(squares{{ row }}, thread) / f32(max(DEPTH, 1u)) + params.eps);
#endif
#endfor
    // The first threads finish a row each.
    var sums = sums0;
#for row in range(1, X_ROWS)
    if thread == {{ row }}u {
        sums = sums{{ row }};
    }
#endfor
    if thread < X_ROWS {
        let row = first_row + thread;
        {{ "finish8(row, column, 4u, " if QUADS == 2 else "finish4(row, column, " }}sums[0], sums[1]);
    }
}
