// A tile of 4 * QUADS samples in workgroup memory: a line for each feature, holding its samples in fours.
// A block is a mat4x4f of four features, each of four samples.
#from "ops/activation/shaders/formulas.wgsl" import activation, helpers, slope
{{ helpers() }}
{{ activation("activate", ACTIVATION) }}
{{ activation("activate_last", OUTPUT_ACTIVATION) }}

// Padded by one, against bank conflicts.
const LINE = QUADS + 1u;
var<workgroup> samples: array<vec4f, LINES * LINE>;

fn stage_block(line: u32, quad: u32, block: mat4x4f) {
#for feature in range(4)
    samples[(line + {{ feature }}u) * LINE + quad] = block[{{ feature }}];
#endfor
}

// Padding rows repeat the last row: zeros might overflow where no real row does.
fn load_samples(first_row: u32, thread: u32) {
#set first = LAYERS[0]
    for (var block = thread; block < QUADS * {{ first.in_tile // 4 }}u; block += THREADS) {
        let column = block % {{ first.in_tile // 4 }}u * 4u;
        let quad = block / {{ first.in_tile // 4 }}u;
        var by_row = mat4x4f();
        if column < {{ first.inputs }}u {
#for row in range(4)
            by_row[{{ row }}] = x_load4(min(first_row + 4u * quad + {{ row }}u, params.rows - 1u) * {{ first.inputs }}u + column, {{ first.inputs }}u - column);
#endfor
        }
        stage_block(column, quad, transpose(by_row));
    }
    workgroupBarrier();
}

// Counted in fours, a constant step folds into the load instruction.
fn packed_quad(index: u32) -> u32 {
    return (params.packed_base + index) / 4u;
}

fn packed_four(quad: u32) -> vec4f {
    return bitcast<vec4f>(packed_unit(quad));
}

fn bias_block(at: u32) -> mat4x4f {
    let bias = packed_load4(at, 4u);
    return mat4x4f(vec4f(bias.x), vec4f(bias.y), vec4f(bias.z), vec4f(bias.w));
}

fn add_outer(acc: mat4x4f, four_samples: vec4f, weights: vec4f) -> mat4x4f {
    return mat4x4f(
        fma(four_samples, vec4f(weights.x), acc[0]), fma(four_samples, vec4f(weights.y), acc[1]),
        fma(four_samples, vec4f(weights.z), acc[2]), fma(four_samples, vec4f(weights.w), acc[3]),
    );
}

{# An infinite input makes the padding NaN, which would reach every output of the next layer. #}
#macro without_padding(block, column, width)
#if width % 8
    {{ block }} = mat4x4f({% for feature in range(4) %}select(vec4f(), {{ block }}[{{ feature }}], {{ column }} + {{ feature }}u < {{ width }}u), {% endfor %});
#endif
#endmacro

#macro each_feature(function, block)
mat4x4f({% for feature in range(4) %}{{ function }}4({{ block }}[{{ feature }}]), {% endfor %})
#endmacro
