// Each row of x, perhaps normalised, as float16 times a factor of its own, so that any range fits.
//
// A workgroup owns a row, and reads it twice. `halves` is (PADDED_K / 32, rows, 32), so a tile's loads are contiguous, with
// zeros past K. With SWAPPED, the middle two of each four change places, which is the order that `halves.wgsl` decodes a quantised weight in.
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("row_sum", "vec2f", "sum") }}
{{ workgroup_reduce("row_max", "f32", "max") }}

fn gained(values: Floats8, k: u32) -> Floats8 {
    return {{ "mul8(values, gain_load8(k, K - k) + splat8(params.weight_offset))" if gain else "values" }};
}

fn run(row: u32, thread: u32) {
    var squares = 0.0;
    var total = vec4f();
    var sizes = vec4f();
    for (var k = 8u * thread; k < K; k += 8u * THREADS) {
        let values = x_load8(row * K + k, K - k);
        let products = gained(values, k);
        squares += dot8(values, values);
        total += abs(products[0]) + abs(products[1]);
        sizes = max(sizes, max(abs(products[0]), abs(products[1])));
    }
    let largest = row_max(max4(sizes), thread);
    let sums = {{ "row_sum(vec2f(squares, dot(total, vec4f(1.0))), thread)" if NORMED or PAIRS else "vec2f()" }};
#if PAIRS
    // Any 32 values then add up to less than 1024, and a lone outlier leaves the rest all the room that there is.
    let scale = float16_scale(min(largest, sums.y / 32.0)) / 1024.0;
#else
    let scale = float16_scale(largest);
#endif
    let rstd = {{ "inverseSqrt(sums.x / f32(K) + params.eps)" if NORMED else "1.0" }};
    if thread == 0u {
        factors_store(row, rstd * inverse_power_of_two(scale));
    }
    for (var k = 8u * thread; k < PADDED_K; k += 8u * THREADS) {
        var values = Floats8();
        if k < K {
            values = gained(x_load8(row * K + k, K - k), k) * scale;
        }
        halves_store8((k / 32u * params.rows + row) * 32u + k % 32u, 8u, {{ "Floats8(values[0].xzyw, values[1].xzyw)" if SWAPPED else "values" }});
    }
}
