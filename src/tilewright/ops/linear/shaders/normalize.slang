// y = x / sqrt(mean(x²) + eps) * (weight_offset + gain), in float16: linear's norm, ahead of the GEMM.
//
// A workgroup takes a row. The norm is not folded into the GEMM, because x itself may be too large for float16.
#include "reduce.slang"

void run(uint group, uint thread) {
    let first = group * params.width;
    var squares = 0.0;
    for (uint column = 4 * thread; column < params.width; column += 4 * THREADS) {
        let values = x_load4(first + column, params.width - column);
        squares += dot(values, values);
    }
    let factor = rsqrt(workgroup_sum(squares, thread) / float(params.width) + params.eps);
    for (uint column = 4 * thread; column < params.width; column += 4 * THREADS) {
        let remaining = params.width - column;
        let gains = {{ "params.weight_offset + gain_load4(column, remaining)" if gain else "1.0" }};
        y_store4(first + column, remaining, x_load4(first + column, remaining) * factor * gains);
    }
}
