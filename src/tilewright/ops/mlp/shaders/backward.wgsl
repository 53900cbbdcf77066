// delta_l = (delta_{l+1} W_{l+1}) * slope(z_l);  dW_l += Σ delta_lᵀ h_l;  db_l += Σ delta_l;  dx = delta_0 W_0
//
// A workgroup takes every nth tile of samples forwards again, keeping each layer's inputs in workgroup memory, then
// backwards, putting each delta in their place. A thread keeps some 4 × 4 blocks of the sums in its registers, and
// adds them to memory at the end. All is in float32, so no loss scale is needed.
#include "samples.wgsl"
#from "samples.wgsl" import each_feature with context
#from "ops/activation/shaders/formulas.wgsl" import slope
{{ slope("slope", ACTIVATION) }}
{{ slope("slope_last", OUTPUT_ACTIVATION) }}

// Four features of four samples: the lines from `line`, times the packed rows of `width` from `at`.
fn product(start: mat4x4f, line: u32, depth: u32, quad: u32, at: u32, width: u32) -> mat4x4f {
    var total = start;
    for (var k = 0u; k < depth; k += UNROLL) {
#for step in range(UNROLL)
        total = plus_outer(total, samples[(line + k + {{ step }}u) * LINE + quad], packed_four(packed_quad(at) + (k + {{ step }}u) * (width / 4u)));
#endfor
    }
    return total;
}

fn spaced_lines(line: u32, spacing: u32, quad: u32) -> mat4x4f {
    let at = line * LINE + quad;
    return mat4x4f(samples[at], samples[at + spacing * LINE], samples[at + 2u * spacing * LINE], samples[at + 3u * spacing * LINE]);
}

// Column i is an input and row o an output. Each thread's four are spaced apart, so that neighbours read neighbours.
fn plus_outer_sums(start: mat4x4f, block: u32, in_line: u32, in_quads: u32, out_line: u32, out_quads: u32) -> mat4x4f {
    var total = start;
    for (var quad = 0u; quad < QUADS; quad++) {
        let deltas = spaced_lines(out_line + block / in_quads % out_quads, out_quads, quad);
        total += transpose(deltas) * spaced_lines(in_line + block % in_quads, in_quads, quad);
    }
    return total;
}

fn line_sum(line: u32) -> f32 {
    var total = vec4f();
    for (var quad = 0u; quad < QUADS; quad++) {
        total += samples[line * LINE + quad];
    }
    return total.x + total.y + total.z + total.w;
}

fn times(a: mat4x4f, b: mat4x4f) -> mat4x4f {
    return mat4x4f(a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]);
}

fn incoming_block(first_row: u32, column: u32) -> mat4x4f {
#set outputs = PLACES[-1].outputs
    var by_row = mat4x4f();
#for row in range(4)
    if first_row + {{ row }}u < params.rows && column < {{ outputs }}u {
        by_row[{{ row }}] = grad_out_load4((first_row + {{ row }}u) * {{ outputs }}u + column, {{ outputs }}u - column);
    }
#endfor
    return transpose(by_row);
}

#macro slots(place)
{{- (place.in_tile * place.out_tile // 16 + THREADS - 1) // THREADS -}}
#endmacro

#macro layer_sum(place)
product(bias_block({{ place.bias_at }}u + column), {{ place.line }}u, {{ place.in_tile }}u, quad, {{ place.at }}u + column, {{ place.out_tile }}u)
#endmacro

fn run(group: u32, thread: u32) {
    let quad = thread % QUADS;
    let column = thread / QUADS * 4u;
#for place in PLACES
#set l = loop.index0
    var slopes{{ l }} = mat4x4f();
    var bias_sum{{ l }} = 0.0;
#for slot in range(slots(place) | int)
    var sums{{ l }}_{{ slot }} = mat4x4f();
#endfor
#endfor
    for (var tile = group; tile < params.tiles; tile += params.groups) {
        let row = (tile * QUADS + quad) * 4u;
        load_samples(tile * QUADS * 4u, thread);
#for place in PLACES
        if column < {{ place.out_tile }}u {
#if not loop.last
            let z = {{ layer_sum(place) }};
            slopes{{ loop.index0 }} = {{ each_feature("slope", "z") }};
            let block = {{ each_feature("activate", "z") }};
#elif OUTPUT_ACTIVATION
            let z = {{ layer_sum(place) }};
            let block = times(incoming_block(row, column), {{ each_feature("slope_last", "z") }});
#else
            let block = incoming_block(row, column);
#endif
            put_block({{ place.line + place.in_tile }}u + column, quad, block);
        }
        workgroupBarrier();
#endfor
#for place in PLACES | reverse
#set l = loop.revindex0
#set out_line = place.line + place.in_tile
#for slot in range(slots(place) | int)
        sums{{ l }}_{{ slot }} = plus_outer_sums(sums{{ l }}_{{ slot }}, thread + {{ slot }}u * THREADS, {{ place.line }}u, {{ place.in_tile // 4 }}u, {{ out_line }}u, {{ place.out_tile // 4 }}u);
#endfor
#if place.has_bias
        bias_sum{{ l }} += line_sum({{ out_line }}u + thread % {{ place.out_tile }}u);
#endif
        workgroupBarrier();
#if l > 0 or dx
        if column < {{ place.in_tile }}u {
            let upstream = product(mat4x4f(), {{ out_line }}u, {{ place.out_tile }}u, quad, {{ place.bias_at + place.out_tile }}u + column, {{ place.in_tile }}u);
#if l > 0
            put_block({{ place.line }}u + column, quad, times(upstream, slopes{{ l - 1 }}));
#else
            let by_row = transpose(upstream);
            for (var spare = 0u; spare < 4u; spare++) {
                if row + spare < params.rows && column < {{ place.inputs }}u {
                    dx_store4((row + spare) * {{ place.inputs }}u + column, {{ place.inputs }}u - column, by_row[spare]);
                }
            }
#endif
        }
        workgroupBarrier();
#endif
#endfor
    }
#for place in PLACES
#set l = loop.index0
#for slot in range(slots(place) | int)
    add_sums{{ l }}(thread + {{ slot }}u * THREADS, sums{{ l }}_{{ slot }});
#endfor
#if place.has_bias
    if thread < {{ place.outputs }}u {
        dbias{{ l }}_add(thread, bias_sum{{ l }});
    }
#endif
#endfor
}

#for place in PLACES
fn add_sums{{ loop.index0 }}(block: u32, sums: mat4x4f) {
#set in_quads = place.in_tile // 4
    for (var cell = 0u; cell < 16u && block < {{ in_quads * place.out_tile // 4 }}u; cell++) {
        let input = block % {{ in_quads }}u + cell / 4u * {{ in_quads }}u;
        let output = block / {{ in_quads }}u + cell % 4u * {{ place.out_tile // 4 }}u;
        if input < {{ place.inputs }}u && output < {{ place.outputs }}u {
            dweight{{ loop.index0 }}_add(output * {{ place.inputs }}u + input, sums[cell / 4u][cell % 4u]);
        }
    }
}
#endfor
