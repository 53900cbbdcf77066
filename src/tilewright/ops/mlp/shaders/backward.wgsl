// delta_l = (delta_{l+1} W_{l+1}) * slope(z_l);  dW_l += Σ delta_lᵀ h_l;  db_l += Σ delta_l;  dx = delta_0 W_0
//
// A workgroup takes every nth tile of samples. It recomputes each layer's inputs into workgroup memory, then goes
// backwards, overwriting them with the deltas. A thread accumulates some 4 × 4 blocks of dW in registers, and adds them
// to memory atomically at the end. All is in float32, so no loss scale is needed.
#include "samples.wgsl"
#from "samples.wgsl" import each_feature, without_padding with context
#from "ops/activation/shaders/formulas.wgsl" import slope
{{ slope("slope", ACTIVATION) }}
{{ slope("slope_last", OUTPUT_ACTIVATION) }}

// Four features of four samples: the lines from `line`, times the packed rows of `width` from `at`.
fn matmul_block(start: mat4x4f, line: u32, k_size: u32, quad: u32, at: u32, width: u32) -> mat4x4f {
    var acc = start;
    for (var k = 0u; k < k_size; k += UNROLL) {
#for step in range(UNROLL)
        acc = add_outer(acc, samples[(line + k + {{ step }}u) * LINE + quad], packed_four(packed_quad(at) + (k + {{ step }}u) * (width / 4u)));
#endfor
    }
    return acc;
}

fn spaced_lines(line: u32, spacing: u32, quad: u32) -> mat4x4f {
    let at = line * LINE + quad;
    return mat4x4f(samples[at], samples[at + spacing * LINE], samples[at + 2u * spacing * LINE], samples[at + 3u * spacing * LINE]);
}

// Column i is an input and row o an output. Each thread's four are spaced apart, so that neighbours read neighbours.
fn accumulate_dweight(start: mat4x4f, block: u32, in_line: u32, in_quads: u32, out_line: u32, out_quads: u32) -> mat4x4f {
    var acc = start;
    for (var quad = 0u; quad < QUADS; quad++) {
        let deltas = spaced_lines(out_line + block / in_quads % out_quads, out_quads, quad);
        acc += transpose(deltas) * spaced_lines(in_line + block % in_quads, in_quads, quad);
    }
    return acc;
}

fn line_sum(line: u32) -> f32 {
    var acc = vec4f();
    for (var quad = 0u; quad < QUADS; quad++) {
        acc += samples[line * LINE + quad];
    }
    return acc.x + acc.y + acc.z + acc.w;
}

fn times(a: mat4x4f, b: mat4x4f) -> mat4x4f {
    return mat4x4f(a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]);
}

fn grad_out_block(first_row: u32, column: u32) -> mat4x4f {
#set outputs = LAYERS[-1].outputs
    var by_row = mat4x4f();
#for row in range(4)
    if first_row + {{ row }}u < params.rows && column < {{ outputs }}u {
        by_row[{{ row }}] = grad_out_load4((first_row + {{ row }}u) * {{ outputs }}u + column, {{ outputs }}u - column);
    }
#endfor
    return transpose(by_row);
}

#macro slots(layer)
{{- (layer.in_tile * layer.out_tile // 16 + THREADS - 1) // THREADS -}}
#endmacro

#macro pre_activation(layer)
matmul_block(bias_block({{ layer.bias_offset }}u + column), {{ layer.line }}u, {{ layer.in_tile }}u, quad, {{ layer.offset }}u + column, {{ layer.out_tile }}u)
#endmacro

fn run(group: u32, thread: u32) {
    let quad = thread % QUADS;
    let column = thread / QUADS * 4u;
#for layer in LAYERS
#set l = loop.index0
    var slopes{{ l }} = mat4x4f();
    var dbias_acc{{ l }} = 0.0;
#for slot in range(slots(layer) | int)
    var dweight_acc{{ l }}_{{ slot }} = mat4x4f();
#endfor
#endfor
    for (var tile = group; tile < params.tiles; tile += params.groups) {
        let row = (tile * QUADS + quad) * 4u;
        load_samples(tile * QUADS * 4u, thread);
#for layer in LAYERS
        if column < {{ layer.out_tile }}u {
#if not loop.last
            var z = {{ pre_activation(layer) }};
{{ without_padding("z", "column", layer.outputs) }}
            slopes{{ loop.index0 }} = {{ each_feature("slope", "z") }};
            let block = {{ each_feature("activate", "z") }};
#elif OUTPUT_ACTIVATION
            var z = {{ pre_activation(layer) }};
{{ without_padding("z", "column", layer.outputs) }}
            let block = times(grad_out_block(row, column), {{ each_feature("slope_last", "z") }});
#else
            let block = grad_out_block(row, column);
#endif
            stage_block({{ layer.line + layer.in_tile }}u + column, quad, block);
        }
        workgroupBarrier();
#endfor
#for layer in LAYERS | reverse
#set l = loop.revindex0
#set out_line = layer.line + layer.in_tile
#for slot in range(slots(layer) | int)
        dweight_acc{{ l }}_{{ slot }} = accumulate_dweight(dweight_acc{{ l }}_{{ slot }}, thread + {{ slot }}u * THREADS, {{ layer.line }}u, {{ layer.in_tile // 4 }}u, {{ out_line }}u, {{ layer.out_tile // 4 }}u);
#endfor
#if layer.has_bias
        dbias_acc{{ l }} += line_sum({{ out_line }}u + thread % {{ layer.out_tile }}u);
#endif
        workgroupBarrier();
#if l > 0 or dx
        if column < {{ layer.in_tile }}u {
            let upstream = matmul_block(mat4x4f(), {{ out_line }}u, {{ layer.out_tile }}u, quad, {{ layer.bias_offset + layer.out_tile }}u + column, {{ layer.in_tile }}u);
#if l > 0
            stage_block({{ layer.line }}u + column, quad, times(upstream, slopes{{ l - 1 }}));
#else
            let by_row = transpose(upstream);
            for (var lane = 0u; lane < 4u; lane++) {
                if row + lane < params.rows && column < {{ layer.inputs }}u {
                    dx_store4((row + lane) * {{ layer.inputs }}u + column, {{ layer.inputs }}u - column, by_row[lane]);
                }
            }
#endif
        }
        workgroupBarrier();
#endif
#endfor
    }
#for layer in LAYERS
#set l = loop.index0
#for slot in range(slots(layer) | int)
    flush_acc{{ l }}(thread + {{ slot }}u * THREADS, dweight_acc{{ l }}_{{ slot }});
#endfor
#if layer.has_bias
    if thread < {{ layer.outputs }}u {
        dbias{{ l }}_add(thread, dbias_acc{{ l }});
    }
#endif
#endfor
}

#for layer in LAYERS
fn flush_acc{{ loop.index0 }}(block: u32, acc: mat4x4f) {
#set in_quads = layer.in_tile // 4
    for (var cell = 0u; cell < 16u && block < {{ in_quads * layer.out_tile // 4 }}u; cell++) {
        let input = block % {{ in_quads }}u + cell / 4u * {{ in_quads }}u;
        let output = block / {{ in_quads }}u + cell % 4u * {{ layer.out_tile // 4 }}u;
        if input < {{ layer.inputs }}u && output < {{ layer.outputs }}u {
            dweight{{ loop.index0 }}_add(output * {{ layer.inputs }}u + input, acc[cell / 4u][cell % 4u]);
        }
    }
}
#endfor
