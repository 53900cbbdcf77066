// y = epilogue(norm(x) · weightᵀ), for a few rows and a packed weight.
//
// A workgroup takes one row of x and QUADS × 4 rows of the weight. A thread keeps 32 inputs in registers, and takes
// them down those rows, BATCH quads at a time, so that loading and norming x cost little for each weight.
#from "dot.wgsl" import group_dot
{{ group_dot("weight", PARTS, DIGITS) }}
#include "ops/linear/sums.wgsl"

var<private> squares: vec4f;

fn eight_inputs(row: u32, k: u32) -> Floats8 {
    let values = x_load8(row * DEPTH + k, 8u);
    squares = fma(values[0], values[0], fma(values[1], values[1], squares));
    return {{ "mul8(values, gain_load8(k, 8u) + splat8(params.weight_offset))" if gain else "values" }};
}

{# With no part, each row finds its own. #}
#macro accumulate(part)
#macro fetch(first, line)
{{ part.name }}_fetch(line_row(column, {{ first }} + {{ line // 4 }}u, {{ line % 4 }}u) - {{ part.first_row }}u, group)
#endmacro
    for (var group = thread; group < DEPTH / 32u; group += THREADS) {
#for line in range(4 * BATCH if part and AHEAD else 0)
        var next{{ line }} = {{ fetch("0u", line) | trim }};
#endfor
        let k = 32u * group;
        let inputs = as_inputs(eight_inputs(row, k), eight_inputs(row, k + 8u), eight_inputs(row, k + 16u), eight_inputs(row, k + 24u));
        for (var first = 0u; first < QUADS; first += BATCH) {
#for line in range(4 * BATCH if part else 0)
            let packed{{ line }} = {{ "next%d" % line if AHEAD else fetch("first", line) | trim }};
#endfor
#if part and AHEAD and BATCH < QUADS
            if first + BATCH < QUADS {
#for line in range(4 * BATCH)
                next{{ line }} = {{ fetch("first + BATCH", line) | trim }};
#endfor
            }
#endif
#for quad in range(BATCH)
            partials[first + {{ quad }}u][thread] += vec4f(
#for line in range(4)
#if part
                {{ part.name }}_product(packed{{ 4 * quad + line }}, group, inputs),
#else
                weight_dot(line_row(column, first + {{ quad }}u, {{ line }}u), group, inputs),
#endif
#endfor
            );
#endfor
        }
    }
#endmacro

fn run(workgroup: u32, thread: u32) {
    // Rows of x vary fastest, so that they share the weight in cache.
    let row = workgroup % params.rows;
    let column = workgroup / params.rows * GROUP_OUTPUTS;
    for (var quad = 0u; quad < QUADS; quad++) {
        partials[quad][thread] = vec4f();
    }
#if STRADDLES
{{ accumulate(none) }}
#else
#for part in PARTS
    if column >= {{ part.first_row }}u{{ " && column < %du" % loop.nextitem.first_row if not loop.last }} {
{{ accumulate(part) }}
    }
#endfor
#endif
#if NORMED
    partials[QUADS][thread] = squares;
#endif
    finish_sums(row, column, thread);
}
