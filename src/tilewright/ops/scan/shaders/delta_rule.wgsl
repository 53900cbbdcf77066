// The gated delta rule on separate arrays. With offsets, one more sequence's workgroups fill the tokens of none.
#set SCALE = "params.scale"
#include "recurrence.wgsl"

const STATE = VALUE_HEADS * KEY_DIM * VALUE_DIM;

var<private> sequence: u32;

fn load_q(token: u32, head: u32, channel: u32) -> vec4f {
    return q_load4((token * HEADS + head) * KEY_DIM + channel, KEY_DIM - channel);
}

fn load_k(token: u32, head: u32, channel: u32) -> vec4f {
    return k_load4((token * HEADS + head) * KEY_DIM + channel, KEY_DIM - channel);
}

fn load_v(token: u32, head: u32, column: u32) -> vec4f {
    return v_load4((token * VALUE_HEADS + head) * VALUE_DIM + column, VALUE_DIM - column);
}

fn load_gates(token: u32, head: u32) -> vec2f {
    return vec2(log_decay_load(token * VALUE_HEADS + head), beta_load(token * VALUE_HEADS + head));
}

fn decode_gates(loaded: vec2f, head: u32) -> vec2f {
    return loaded;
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
    out_store4((token * VALUE_HEADS + head) * VALUE_DIM + column, VALUE_DIM - column, if_live(span, values));
}

#if offsets
fn fill(span: Span, start: u32, stop: u32, group: u32, thread: u32) {
    let column = group % BLOCKS * COLUMNS + 4u * thread % COLUMNS;
    for (var token = start + 4u * thread / COLUMNS; token < stop && column < VALUE_DIM; token += 4u * PARTS) {
        store_output(span, token, group / BLOCKS % VALUE_HEADS, column, vec4f());
    }
}
#endif

fn run(group: u32, thread: u32) {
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
