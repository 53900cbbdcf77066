// y = MLP(x), in float32, with hidden values only in workgroup memory.
//
// A workgroup takes one tile of samples through every layer, in layer. A thread computes up to 8 features of 8 samples,
// so four loads feed 64 FMAs. Weights are read packed, from global memory.
#include "limits.wgsl"
#include "samples.wgsl"
#from "samples.wgsl" import each_feature, without_padding with context

fn run(dispatched: u32, thread: u32) {
    let group = in_launch(dispatched);
    let first_row = group * QUADS * 4u;
    load_samples(first_row, thread);
#for layer in LAYERS
#set is_last = loop.last
#set blocks = QUADS * layer.out_tile // 4
#set down = 2 if blocks > 2 * THREADS else 1
#set across = 2 if blocks > THREADS else 1
#set row_groups = QUADS // down
#set column_groups = layer.out_tile // (4 * across)
    {
        // Neighbouring threads write neighbouring words: of y at the end, and of workgroup memory before that.
        let quad = {{ "thread / %du" % column_groups if is_last else "thread %% %du" % row_groups }};
        let column = {{ "thread %% %du" % column_groups if is_last else "thread / %du" % row_groups }} * 4u;
        let has_work = thread < {{ row_groups * column_groups }}u;
#for i in range(down)
#for j in range(across)
        var z{{ i }}{{ j }} = bias_block({{ layer.bias_offset + 4 * j * column_groups }}u + column % {{ 4 * column_groups }}u);
#endfor
#endfor
        if has_work {
            for (var k = 0u; k < {{ layer.in_tile }}u; k += UNROLL) {
                let line = k * LINE + quad;
                let at = packed_quad({{ layer.offset }}u + column) + k * {{ layer.out_tile // 4 }}u;
#for step in range(UNROLL)
#for i in range(down)
#for j in range(across)
                z{{ i }}{{ j }} = add_outer(z{{ i }}{{ j }}, samples[line + {{ step * (QUADS + 1) + i * row_groups }}u], packed_four(at + {{ step * layer.out_tile // 4 + j * column_groups }}u));
#endfor
#endfor
#endfor
            }
        }
#if not is_last
        workgroupBarrier();
#endif
        if has_work {
#for i in range(down)
#for j in range(across)
#if is_last
            store_block(first_row + 4u * (quad + {{ i * row_groups }}u), column + {{ 4 * j * column_groups }}u, {{ each_feature("activate_last", "z%d%d" % (i, j)) }});
#else
{{ without_padding("z%d%d" % (i, j), "column + %du" % (4 * j * column_groups), layer.outputs) }}
            stage_block(column + {{ 4 * j * column_groups }}u, quad + {{ i * row_groups }}u, {{ each_feature("activate", "z%d%d" % (i, j)) }});
#endif
#endfor
#endfor
        }
#if not is_last
        workgroupBarrier();
#endif
    }
#endfor
}

fn store_block(first_row: u32, column: u32, block: mat4x4f) {
#set outputs = LAYERS[-1].outputs
    let by_row = transpose(block);
    for (var row = 0u; row < 4u; row++) {
        if first_row + row < params.rows && column < {{ outputs }}u {
            y_store4((first_row + row) * {{ outputs }}u + column, {{ outputs }}u - column, by_row[row]);
        }
    }
}
