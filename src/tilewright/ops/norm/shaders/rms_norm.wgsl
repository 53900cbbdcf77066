// z = x + residual;  y = scale * (z / sqrt(mean(z²) + eps) * (weight_offset + weight) + post_residual)
//
// A workgroup owns a row, and a thread takes eight elements at a time. With KEPT chunks per thread the row stays in
// registers, and each byte moves once. With KEPT = 0 it is too wide for that, and is read twice.
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("row_sum", "f32", "sum") }}

const SPAN = 8u * THREADS;

fn load_sum(row: u32, column: u32) -> Floats8 {
    var z = Floats8();
    if column < WIDTH {
        z = x_load8(row + column, WIDTH - column);
#if residual
        z += residual_load8(row + column, WIDTH - column);
#endif
    }
    return z;
}

fn finish(row: u32, column: u32, z: Floats8, inverse_rms: f32) {
    if column >= WIDTH {
        return;
    }
    let remaining = WIDTH - column;
#if z_out
    z_out_store8(row + column, remaining, z);
#endif
    var result = z * inverse_rms;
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
#for chunk in range(KEPT)
    let z{{ chunk }} = load_sum(row, first + {{ chunk }}u * SPAN);
#endfor
#for chunk in range(KEPT)
    squares += dot8(z{{ chunk }}, z{{ chunk }});
#else
    for (var column = first; column < WIDTH; column += SPAN) {
        let z = load_sum(row, column);
        squares += dot8(z, z);
    }
#endfor
    let inverse_rms = inverseSqrt(row_sum(squares, thread) / f32(WIDTH) + params.eps);
#for chunk in range(KEPT)
    finish(row, first + {{ chunk }}u * SPAN, z{{ chunk }}, inverse_rms);
#else
    for (var column = first; column < WIDTH; column += SPAN) {
        finish(row, column, load_sum(row, column), inverse_rms);
    }
#endfor
}
