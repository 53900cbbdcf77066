// y = MLP(x), on tensor cores. A workgroup takes every nth block of rows through all the layers, and prefetches the next.
#include "limits.wgsl"
#import "tensor_block.wgsl" as block with context
{{ block.definitions() }}

fn run(dispatched: u32, thread: u32) {
    let start = in_launch(dispatched) * BLOCK_ROWS;
{{ block.places() }}
    var factor = 1.0;
    {
{{ block.declare("x_next", LAYERS[0].in_tiles, "x_Fetched") }}
{{ block.fetch(x, LAYERS[0].inputs, "start") }}
{{ block.stage_inputs("factor") }}
    }
#for layer in LAYERS
{{ block.hold(layer.first_tile, TILINGS[loop.index], layer.in_tiles) }}
#endfor
    for (var first = start; first < params.rows; first += params.step) {
{{ block.declare("x_next", LAYERS[0].in_tiles, "x_Fetched") }}
        // In a branch, which keeps the compiler from moving the loads down to their use.
        if first + params.step < params.rows {
{{ block.fetch(x, LAYERS[0].inputs, "first + params.step") }}
        }
#for layer in LAYERS
#set index, is_last = loop.index0, loop.last
        workgroupBarrier();
{{ block.matmul(0, layer.first_tile, TILINGS[index + 1], layer.in_tiles) }}
        workgroupBarrier();
        {
{{ block.declare("values", layer.out_tiles) }}
#call(turn) block.each_unit(layer.outputs)
            let z = {{ block.pre_activation(index, "factor") }};
            values{{ turn }} = {{ block.both("activate%d_" % index, "z") }};
#if is_last
            if first + row < params.rows {
                y_store8((first + row) * {{ layer.outputs }}u + 8u * unit, {{ layer.outputs }}u - 8u * unit, values{{ turn }});
            }
#endif
#endcall
{{ block.stage(0, layer.outputs, "factor") if not is_last }}
        }
#endfor
{{ block.stage_inputs("factor") }}
    }
}
