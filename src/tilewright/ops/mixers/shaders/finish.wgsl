// The norm and the gate silu(z) after a scan, and Mamba-2's skip. A workgroup owns one group of one token, in registers.
#include "limits.wgsl"
#include "ops/activation/shaders/functions.wgsl"
#include "ops/_common/sequences.wgsl"
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("group_sum", "f32", "sum") }}

// Then no load is in a branch, where it would wait for the one before.
const IS_FULL = WIDTH % (4u * THREADS) == 0u;

fn load_gate(token: u32, channel: u32, remaining: u32) -> vec4f {
    return activate4(projected_load4(token * STRIDE + Z + channel, remaining));
}

// What is normalised.
fn load_value(token: u32, first: u32, column: u32) -> vec4f {
    var value = vec4f();
    if IS_FULL || column < WIDTH {
        let channel = first + column;
        value = scanned_load4(token * (GROUPS * WIDTH) + channel, WIDTH - column);
#if not IS_DELTA
        let heads = (first + min(column + vec4u(0u, 1u, 2u, 3u), vec4(WIDTH - 1u))) / VALUE_DIM;
        let skips = vec4(skip_load(heads.x), skip_load(heads.y), skip_load(heads.z), skip_load(heads.w));
        value += skips * convolved_load4(token * CHANNELS + V + channel, WIDTH - column);
        value *= load_gate(token, channel, WIDTH - column);
#endif
    }
    return value;
}

fn store_result(span: Span, token: u32, first: u32, column: u32, normalized: vec4f) {
    if IS_FULL || column < WIDTH {
        var result = normalized;
#if weight
        result *= weight_load4({{ "column" if IS_DELTA else "first + column" }}, WIDTH - column) + params.weight_offset;
#endif
#if IS_DELTA
        result *= load_gate(token, first + column, WIDTH - column);
#endif
        y_store4(token * (GROUPS * WIDTH) + first + column, WIDTH - column, if_live(span, result));
    }
}

fn run(group: u32, thread: u32) {
#set chunks = (WIDTH + 4 * THREADS - 1) // (4 * THREADS)
    let token = group / GROUPS;
    let first = group % GROUPS * WIDTH;
    var squares = 0.0;
#for chunk in range(chunks)
    let value{{ chunk }} = load_value(token, first, 4u * ({{ chunk }}u * THREADS + thread));
    squares += dot(value{{ chunk }}, value{{ chunk }});
#endfor
    let span = checked(span_of(sequence_of(token)), offsets_are_valid(thread));
    let rstd = inverseSqrt(group_sum(squares, thread) / f32(WIDTH) + params.eps);
#for chunk in range(chunks)
    store_result(span, token, first, 4u * ({{ chunk }}u * THREADS + thread), value{{ chunk }} * rstd);
#endfor
}
