// delta = grad_out * loss_scale * slope(x × weightᵀ + bias), in float16, for a layer of any width.
#from "tiles.slang" import elementwise, tile_accessors with context
#from "ops/activation/shaders/formulas.slang" import helpers, SLOPES
#include "ops/linear/shaders/gemm.slang"
{{ helpers() }}
{{ tile_accessors(grad_out) }}
{{ tile_accessors(delta) }}
{{ elementwise("through", "b * " ~ ("loss_scale_load(0) * " if loss_scale else "") ~ SLOPES[ACTIVATION], ("a", "b")) }}

[ForceInline] void finish(Sums sums, uint row, uint column) {
    let incoming = grad_out_load_tile(row, column, params.rows, params.columns);
    delta_store_tile(through(with_bias(sums, column, 0), incoming), row, column, params.rows, params.columns);
}
