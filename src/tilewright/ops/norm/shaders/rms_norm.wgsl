// z = x + residual;  y = scale * (z / sqrt(mean(z²) + eps) * (weight_offset + weight) + post_residual)
//
// A workgroup owns a row, and a thread takes chunks of eight elements. The op is memory-bound, so a thread holds its
// REGISTER_CHUNKS chunks in registers, and each byte moves once. With 0 the row is too wide, and is read twice.
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("row_sum", "f32", "sum") }}

const BLOCK_N = 8u * THREADS;

fn load_z(row: u32, column: u32) -> Floats8 {
    var z = Floats8();
    if column < WIDTH {
        z = x_load8(row + column, WIDTH - column);
#if residual
        z += residual_load8(row + column, WIDTH - column);
#endif
    }
    return z;
}

fn store_outputs(row: u32, column: u32, z: Floats8, rstd: f32) {
    if column >= WIDTH {
        return;
    }
    let remaining = WIDTH - column;
#if z_out
    z_out_store8(row + column, remaining, z);
#endif
    var result = z * rstd;
#if weight
    result = mul8(result, weight_load8(column, remaining) + splat8(params.weight_offset));
#endif
#if post_residual
    result += post_residual_load8(row + column, remaining);
#endif
    y_store8(row + column, remaining, result * params.scale);
}

fn run(group: u32, thread: u32) {
    let row = group * WIDTH;
    let first = 8u * thread;
    var squares = 0.0;
#for chunk in range(REGISTER_CHUNKS)
    let z{{ chunk }} = load_z(row, first + {{ chunk }}u * BLOCK_N);
#endfor
#for chunk in range(REGISTER_CHUNKS)
    squares += dot8(z{{ chunk }}, z{{ chunk }});
#else
    for (var column = first; column < WIDTH; column += BLOCK_N) {
        let z = load_z(row, column);
        squares += dot8(z, z);
    }
#endfor
    let rstd = inverseSqrt(row_sum(squares, thread) / f32(WIDTH) + params.eps);
#for chunk in range(REGISTER_CHUNKS)
    store_outputs(row, first + {{ chunk }}u * BLOCK_N, z{{ chunk }}, rstd);
#else
    for (var column = first; column < WIDTH; column += BLOCK_N) {
        store_outputs(row, column, load_z(row, column), rstd);
    }
#endfor
}
