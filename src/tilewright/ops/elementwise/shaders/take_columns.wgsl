// y[row, j] = x[row, order[j]]. A thread fills four of a row, which has `chunks` of them.

fn run(group: u32, thread: u32) {
    let index = group * THREADS + thread;
    let row = index / params.chunks;
    if row < params.rows {
        let start = row * params.width;
        let column = index % params.chunks * 4u;
        var values: vec4f;
        for (var lane = 0u; lane < 4u; lane++) {
            values[lane] = x_load(start + u32(order_load(min(column + lane, params.width - 1u))));
        }
        y_store4(start + column, params.width - column, values);
    }
}
