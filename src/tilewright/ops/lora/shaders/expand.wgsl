// y = epilogue(base + low · b[adapter]). A thread takes four outputs of one row. A bad adapter gives NaN.
#include "ops/linear/shaders/epilogue.wgsl"

const QUADS = (OUTPUTS + 3u) / 4u;
const N = OUTPUTS * {{ 2 if GATED else 1 }}u;

fn run(group: u32, thread: u32) {
    let row = (group * THREADS + thread) / QUADS;
    let column = (group * THREADS + thread) % QUADS * 4u;
    if row >= params.rows {
        return;
    }
    let left = OUTPUTS - column;
    let adapter = u32(adapters_load(row));
    // The update is summed by itself, since each term would otherwise be rounded to the base's last digit.
    var acc = vec4f();
    var up = vec4f();
    if adapter < params.count {
        for (var rank = 0u; rank < RANK; rank++) {
            let factor = low_load(row * RANK + rank);
            let at = (adapter * RANK + rank) * N + column;
            acc += factor * b_load4(at, left);
#if GATED
            up += factor * b_load4(at + OUTPUTS, left);
#endif
        }
    }
    if adapter >= params.count && i32(adapter) != -1 {
        y_store4(row * OUTPUTS + column, left, vec4f(bitcast<f32>(hidden_nan_bits())));
        flag_fault();
        return;
    }
#if GATED
    up += base_load4(row * N + OUTPUTS + column, left);
#endif
    store_output4(row, column, acc + base_load4(row * N + column, left), up);
}
