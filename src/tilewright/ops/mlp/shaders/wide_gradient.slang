// result = a matmul / loss_scale: a wide layer's gradient for its inputs, or added atomically, for its weight or bias.
#from "tiles.slang" import elementwise, tile_accessors with context
#include "ops/linear/shaders/gemm.slang"
{{ tile_accessors(result) }}
{{ elementwise("without_scale", "a / loss_scale_load(0)" if loss_scale else "a") }}

[ForceInline] void finish(Sums sums, uint row, uint column) {
    let tile = without_scale(sums);
    result_{{ "add" if result.atomic else "store" }}_tile(tile, row, column, params.rows, params.columns);
}
