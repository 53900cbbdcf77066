// y = epilogue(norm(x) · weightᵀ) as a GEMV, for a few rows and a quantised weight.
//
// A workgroup takes one row of x and QUADS × 4 rows of the weight. A thread keeps 32 inputs in registers, and takes
// them down those rows, BATCH quads at a time, so that loading and norming x cost little for each weight. With PREFETCH,
// a batch loads while the one before it is multiplied. The loop stays rolled: a layer's shaders must fit in the GPU's
// instruction cache together, and a larger one that is faster alone makes a model slower.
#include "limits.wgsl"
#from "quant/shaders/dot.wgsl" import group_dot
{{ group_dot("weight", PARTS) }}
#include "gemv_reduce.wgsl"

var<private> squares: f32;

fn eight_inputs(row: u32, k: u32) -> Floats8 {
    let values = x_load8(row * K + k, 8u);
    squares = add_dot8(squares, values, values);
    return {{ "with_gains(values, gain_load8(k, 8u))" if gain else "values" }};
}

{# With no part, each row finds its own. #}
#macro accumulate(part)
#macro fetch_batch(first)
#for n in range(4 * BATCH if part else 0)
            next[{{ n }}] = {{ part.name }}_fetch(quad_row(column, {{ first }} + {{ n // 4 }}u, {{ n % 4 }}u) - {{ part.first_row }}u, group);
#endfor
#endmacro
    for (var group = thread; group < K / 32u; group += THREADS) {
        let k = 32u * group;
#if PREFETCH
        // Always true, but the compiler cannot tell. It would otherwise sink each load to its use.
        if k < params.k {
{{ fetch_batch("0u") }}
        }
#endif
        let inputs = as_inputs(eight_inputs(row, k), eight_inputs(row, k + 8u), eight_inputs(row, k + 16u), eight_inputs(row, k + 24u));
        for (var first = 0u; first < QUADS; first += BATCH) {
#if PREFETCH
            let packed = next;
            if first + BATCH < QUADS && k + first < params.k {
{{ fetch_batch("first + BATCH") }}
            }
#else
{{ fetch_batch("first") }}
            let packed = next;
#endif
#for quad in range(BATCH)
            add_partial(first + {{ quad }}u, thread, vec4f(
#for n in range(4)
#if part
                {{ part.name }}_packed_dot(packed[{{ 4 * quad + n }}], group, inputs),
#else
                weight_dot(quad_row(column, first + {{ quad }}u, {{ n }}u), group, inputs),
#endif
#endfor
            ));
#endfor
        }
    }
#endmacro

fn run(workgroup: u32, thread: u32) {
    let origin = origin_of(workgroup);
    let row = origin.x;
    let column = origin.y;
    for (var quad = 0u; quad < QUADS; quad++) {
        set_partial(quad, thread, vec4f());
    }
    var next: array<Packed, 4u * BATCH>;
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
    set_partial(QUADS, thread, vec4f(squares, 0.0, 0.0, 0.0));
#endif
    reduce_and_store(row, column, thread);
}
