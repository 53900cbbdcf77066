// y = x × weightᵀ, then in order: bias, activation, the gate, scale, residual. gemm.slang splits the work.
#from "tiles.slang" import elementwise, tile_accessors with context
#from "ops/activation/shaders/formulas.slang" import helpers, VALUES
#include "gemm.slang"
{{ helpers() }}
{{ tile_accessors(y) }}
{{ tile_accessors(residual) if residual }}
#set formula = VALUES[ACTIVATION] ~ (" * b" if GATED else "") ~ " * params.scale"
{{ elementwise("activated", formula, ("a", "b") if GATED else ("a",)) }}
{{ elementwise("added", "a + b", ("a", "b")) }}

[ForceInline] void finish(Sums sums, {{ "Sums up, " if GATED }}uint row, uint column) {
    var result = activated(with_bias(sums, column, 0){{ ", with_bias(up, column, params.columns)" if GATED }});
#if residual
    result = added(result, residual_load_tile(row, column, params.rows, params.columns));
#endif
    y_store_tile(result, row, column, params.rows, params.columns);
}
