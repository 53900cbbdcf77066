// The gated delta rule on separate arrays. With offsets, one more sequence's workgroups fill the tokens of none.
#include "limits.wgsl"
#set SCALE, QUERIES, KEYS, VALUES = "params.scale", q, k, v
#include "chunks.wgsl" if scratch else "recurrence.wgsl"

const STATE = VALUE_HEADS * KEY_DIM * VALUE_DIM;

var<private> sequence: u32;

fn q_at(token: u32, head: u32) -> u32 {
    return (token * HEADS + head) * KEY_DIM;
}

fn k_at(token: u32, head: u32) -> u32 {
    return q_at(token, head);
}

fn v_at(token: u32, head: u32) -> u32 {
    return (token * VALUE_HEADS + head) * VALUE_DIM;
}

fn load_gates(token: u32, head: u32) -> vec4f {
    return vec4(log_decay_load(token * VALUE_HEADS + head), beta_load(token * VALUE_HEADS + head), 0.0, 0.0);
}

fn decode_gates(loaded: vec4f) -> vec2f {
    return loaded.xy;
}

fn load_state(slot: u32, cell: u32) -> f32 {
    return {{ "initial_load(slot * STATE + cell)" if initial else "0.0" }};
}

fn store_state(span: Span, cell: u32, value: f32) {
#if last
    last_store(sequence * STATE + cell, if_live(span, vec4(value)).x);
#endif
}

fn store_output(span: Span, token: u32, head: u32, column: u32, values: vec4f) {
    out_store4(v_at(token, head) + column, VALUE_DIM - column, if_live(span, values));
}

#if not PREPARES
#if offsets
fn fill(span: Span, start: u32, stop: u32, group: u32, thread: u32) {
    let column = group % BLOCKS * COLUMNS + 4u * thread % COLUMNS;
    for (var token = start + 4u * thread / COLUMNS; token < stop && column < VALUE_DIM; token += 4u * PARTS) {
        store_output(span, token, group / BLOCKS % VALUE_HEADS, column, vec4f());
    }
}
#endif

fn run(dispatched: u32, thread: u32) {
    let group = in_launch(dispatched);
    let is_valid = offsets_are_valid(thread);
    sequence = group / GROUPS_PER_SEQUENCE;
    if group / GROUPS_PER_SEQUENCE < params.count {
        scan(group, thread, is_valid);
#if offsets
    } else if is_valid {
        fill(span_of(params.count), 0u, u32(offsets_load(0u)), group, thread);
        fill(span_of(params.count), u32(offsets_load(params.count)), params.tokens, group, thread);
    } else {
        fill(checked(Span(), false), 0u, params.tokens, group, thread);
        flag_fault();
#endif
    }
}
#endif
