// y = epilogue(norm(x) · weightᵀ), for a few rows, where the time goes in reading the weight.
//
// A workgroup takes one row of x and QUADS × 4 rows of the weight, which its threads read side by side, 16 bytes
// each. The norm's divisor is the same for a whole row, so it is found on the way and applied to the sums.
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("sum4", "vec4f", "sum") }}
{{ workgroup_reduce("sum1", "f32", "sum") }}
#include "epilogue.wgsl"

fn run(group: u32, thread: u32) {
    // Rows of x vary fastest, so that they share the weight in cache.
    let row = group % params.rows;
    let column = group / params.rows * GROUP_OUTPUTS;
#for line in range(4 * QUADS)
    let line{{ line }} = DEPTH * weight_row(column + {{ line % GROUP_OUTPUTS }}u, {{ (line >= GROUP_OUTPUTS) | lower }});
#endfor
    var sums = Floats8();
    var squares = 0.0;
    for (var start = 8u * thread; start < DEPTH; start += 8u * THREADS * UNROLL) {
#for step in range(UNROLL)
        if {{ "true" if DEPTH % (8 * THREADS * UNROLL) == 0 else "start + %du < DEPTH" % (8 * THREADS * step) }} {
            let k = start + {{ 8 * THREADS * step }}u;
            var inputs = x_load8(row * DEPTH + k, DEPTH - k);
            squares += dot8(inputs, inputs);
#if gain
            inputs = mul8(inputs, gain_load8(k, DEPTH - k) + splat8(params.weight_offset));
#endif
#for line in range(4 * QUADS)
            sums[{{ line // 4 }}][{{ line % 4 }}] += dot8(inputs, weight_load8(line{{ line }} + k, DEPTH - k));
#endfor
        }
#endfor
    }
#for quad in range(QUADS)
    sums[{{ quad }}] = sum4(sums[{{ quad }}], thread);
#endfor
#if NORMED
    sums *= inverseSqrt(sum1(squares, thread) / f32(max(DEPTH, 1u)) + params.eps);
#endif
    if thread == 0u {
        {{ "finish8(row, column, 4u, " if QUADS == 2 else "finish4(row, column, " }}sums[0], sums[1]);
    }
}
