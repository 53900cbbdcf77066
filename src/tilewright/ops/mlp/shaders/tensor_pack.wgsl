// Lays out a network for tensor cores: each weight as whole float16 tiles, perhaps its transpose too, and each bias in
// float32, all padded with zeros. SHARES workgroups take a layer. With SCALED, each first finds its largest weight.
#include "limits.wgsl"
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("group_max", "u32", "max") if SCALED }}

#macro store_unit(first_tile, steps, element)
        {
            let across = index / {{ 32 * steps }}u * 16u + index / 2u % 16u;
            let along = index / 32u % {{ steps }}u * 16u + index % 2u * 8u;
            packed_set_unit(params.packed_base / 4u + {{ 32 * first_tile }}u + index, vec4u(
#for pair in range(4)
                pack_float16(scale * vec2f({{ element % (2 * pair) }}, {{ element % (2 * pair + 1) }})),
#endfor
            ));
        }
#endmacro

#for layer in LAYERS
#set l = loop.index0
fn element{{ l }}(output: u32, input: u32) -> f32 {
    let value = weight{{ l }}_load(min(output, {{ layer.outputs - 1 }}u) * {{ layer.inputs }}u + min(input, {{ layer.inputs - 1 }}u));
    return select(0.0, value, output < {{ layer.outputs }}u && input < {{ layer.inputs }}u);
}

fn pack{{ l }}(index: u32, thread: u32) {
#if SCALED
    var largest = 0u;
    for (var at = thread; at < {{ layer.outputs * layer.inputs }}u; at += THREADS) {
        let size = bitcast<u32>(weight{{ l }}_load(at)) & 0x7fffffffu;
        largest = max(largest, select(0u, size, size < 0x7f800000u));
    }
    let scale = float16_scale(bitcast<f32>(group_max(largest, thread)));
    if index == 0u {
        packed_store4(FIRST_FACTOR + {{ 4 * l }}u, 4u, vec4f(inverse_power_of_two(scale)));
    }
#else
    let scale = 1.0;
#endif
    if index < {{ 32 * layer.in_tiles * layer.out_tiles }}u {
{{ store_unit(layer.first_tile, layer.in_tiles, "element" ~ l ~ "(across, along + %du)") }}
{{ store_unit(layer.first_transposed, layer.out_tiles, "element" ~ l ~ "(along + %du, across)") if TRANSPOSED }}
    }
#if layer.first_bias is not none
    if index < {{ 4 * layer.out_tiles }}u {
        let outputs = 4u * index + vec4u(0u, 1u, 2u, 3u);
        let biases = vec4f({% for lane in "xyzw" %}bias{{ l }}_load(min(outputs.{{ lane }}, {{ layer.outputs - 1 }}u)), {% endfor %});
        packed_store4({{ layer.first_bias }}u + 4u * index, 4u, select(vec4f(), biases, outputs < vec4u({{ layer.outputs }}u)));
    }
#endif
}
#endfor

fn run(group: u32, thread: u32) {
#for layer in LAYERS
    if group / SHARES == {{ loop.index0 }}u {
        pack{{ loop.index0 }}(group % SHARES * THREADS + thread, thread);
    }
#endfor
}
