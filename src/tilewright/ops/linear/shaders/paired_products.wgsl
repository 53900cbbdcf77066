{#
The products of float16_mainloop.wgsl without tensor cores. A thread has THREAD_ROWS × 8 results, and each instruction
multiplies a pair along K, which most GPUs do at twice the rate of float32.

At most 32 products are summed in float16, and those sums in float32. That errs by about 2^-10 of a typical result,
a quarter of what rounding it to bfloat16 does. No such sum can overflow, by the scales of both operands.
#}
#set SCRATCH = 0
{# It suits rows whose largest weight is from 2^-8 to 2. #}
#set GUESS = 16.0

#macro definitions()
const LEAST_BOUND = 0.0625f;
const MOST_BOUND = 32.0f;

// A thread's columns are two runs of four, and are staged 16 apart, so that neighbours read other banks.
fn staged_column(index: u32) -> u32 {
    return index / 64u * 64u + index % 16u * 4u + index / 16u % 4u;
}

fn add_products(sum: vec2h, a: vec4u, b: vec4u) -> vec2h {
    var total = sum;
#for word in "xyzw"
    total = fma(as_halves(a.{{ word }}), as_halves(b.{{ word }}), total);
#endfor
    return total;
}
#endmacro

#macro declare()
#for row in range(THREAD_ROWS)
    var sums{{ row }}: Floats8;
#endfor
#endmacro

#macro clear()
#for row in range(THREAD_ROWS)
        sums{{ row }} = Floats8();
#endfor
#endmacro

#macro multiply(stride)
            let first_row = thread / 16u * THREAD_ROWS;
#for index in range(8 * THREAD_ROWS)
            var pair{{ index }} = vec2h();
#endfor
            for (var unit = 0u; unit < BLOCK_K / 8u; unit++) {
#for row in range(THREAD_ROWS)
                let left{{ row }} = staged[first_row / 16u][(first_row % 16u + {{ row }}u) * {{ stride }}u + unit];
#endfor
#for column in range(8)
                let right{{ column }} = staged[BLOCK_M / 16u + {{ column }}u][thread % 16u * {{ stride }}u + unit];
#for row in range(THREAD_ROWS)
                pair{{ 8 * row + column }} = add_products(pair{{ 8 * row + column }}, left{{ row }}, right{{ column }});
#endfor
#endfor
            }
#for index in range(8 * THREAD_ROWS)
            sums{{ index // 8 }}[{{ index // 4 % 2 }}][{{ index % 4 }}] += f32(pair{{ index }}.x) + f32(pair{{ index }}.y);
#endfor
#endmacro

#macro store(stride)
    workgroupBarrier();
    let unscale = Floats8({% for column in range(8) %}column_factors[thread % 16u + {{ 16 * column }}u], {% endfor %});
#for row in range(THREAD_ROWS)
    {
        let row = thread / 16u * THREAD_ROWS + {{ row }}u;
        let results = mul8(sums{{ row }}, unscale) * factors_load(a_row(row));
        store_tile(row, thread % 16u * 4u, results[0], results[1]);
    }
#endfor
#endmacro
