// A tile of x · weightᵀ, in float16 if the launch says so. The shader that includes this defines `store_tile` and
// calls `mainloop`, as gemm_mainloop.wgsl says, and names the row of x and of the weight for each one in the tile:
//   fn a_row(row: u32) -> u32
//   fn b_row(column: u32) -> u32
#if FLOAT16
#include "ops/linear/shaders/float16_mainloop.wgsl"
#else
#include "ops/linear/shaders/gemm_mainloop.wgsl"
#from "quant/shaders/matrix.wgsl" import matrix
{{ matrix("weight", PARTS, K) }}

fn load_a(row: u32, k: u32) -> vec4f {
    return x_load4(a_row(row) * K + k, K - k);
}

fn load_b(column: u32, k: u32) -> vec4f {
    return weight_at4(b_row(column), k);
}
#endif
