// S = exp(log_decay) * S;  S += outer(k, beta * (v - k @ S));  out = SCALE * q @ S.  Unless it CORRECTS, k @ S is left out.
//
// A workgroup keeps COLUMNS columns of one value head's state in registers for a whole sequence, ROWS rows of one column
// to a thread. Tokens come through workgroup memory in chunks of TOKENS, each fetched while the one before is worked on.
// A token costs one barrier, since q and k both multiply the old state: q @ S_new = decay * q @ S + (q · k) * update.
// Without tensor cores the matmul form of a chunk saves no arithmetic.
//
// The shader that includes this calls `scan`, and defines how memory is reached. A vec4 is four channels.
//   load_q(token, head, channel), load_k(...), load_v(...)
//   load_gates(token, head) -> vec2f, and decode_gates(loaded, head), which gives log_decay and beta
//   load_state(slot, cell), store_state(span, cell, value)
//   store_output(span, token, head, column, values); its neighbours are in `staged_values`
#include "ops/_common/sequences.wgsl"
#set quads = ROWS // 4
#set fetches = (PARTS * quads + STAGERS - 1) // STAGERS

const QUADS = PARTS * ROWS / 4u;
const BLOCKS = (VALUE_DIM + COLUMNS - 1u) / COLUMNS;
const GROUPS_PER_SEQUENCE = VALUE_HEADS * BLOCKS;

// What one thread fetches of a chunk.
struct Fetched {
    q: array<vec4f, {{ fetches }}>,
    k: array<vec4f, {{ fetches }}>,
    v: vec4f,
    gates: vec2f,
}

// A token's scalars. The factors that normalise q and k are applied to their products.
struct Factors {
    decay: f32,
    beta: f32,
    q: f32,
    k: f32,
    q_dot_k: f32,
}

var<workgroup> staged_q: array<vec4f, TOKENS * QUADS>;
var<workgroup> staged_k: array<vec4f, TOKENS * QUADS>;
// v, and then the output in its place.
var<workgroup> staged_values: array<f32, TOKENS * COLUMNS>;
var<workgroup> partial_dots: array<vec3f, TOKENS * STAGERS>;
var<workgroup> factors: array<Factors, TOKENS>;
var<workgroup> partial_sums: array<vec2f, 2u * THREADS>;

fn fetch(first: u32, stop: u32, head: u32, first_column: u32, thread: u32) -> Fetched {
    var fetched = Fetched();
    let key_head = {{ "head % HEADS" if TILED_HEADS else "head / (VALUE_HEADS / HEADS)" }};
    let token = first + thread / STAGERS;
#for index in range(fetches)
    {
        let channel = 4u * (thread % STAGERS + {{ index }}u * STAGERS);
        if thread < TOKENS * STAGERS && token < stop && channel < KEY_DIM {
            fetched.q[{{ index }}] = load_q(token, key_head, channel);
            fetched.k[{{ index }}] = load_k(token, key_head, channel);
        }
    }
#endfor
    let row = 4u * thread / COLUMNS;
    let column = first_column + 4u * thread % COLUMNS;
    if row < TOKENS && first + row < stop && column < VALUE_DIM {
        fetched.v = load_v(first + row, head, column);
    }
    if thread < TOKENS && first + thread < stop {
        fetched.gates = load_gates(first + thread, head);
    }
    return fetched;
}

fn stage(fetched: Fetched, head: u32, thread: u32) {
    if thread < TOKENS * STAGERS {
        var dots = vec3f();
#for index in range(fetches)
        if thread % STAGERS + {{ index }}u * STAGERS < QUADS {
            let q = fetched.q[{{ index }}];
            let k = fetched.k[{{ index }}];
            let at = thread / STAGERS * QUADS + thread % STAGERS + {{ index }}u * STAGERS;
            staged_q[at] = q;
            staged_k[at] = k;
            dots += vec3(dot(q, q), dot(k, k), dot(q, k));
        }
#endfor
        partial_dots[thread] = dots;
    }
    if 4u * thread < TOKENS * COLUMNS {
#for lane in range(4)
        staged_values[4u * thread + {{ lane }}u] = fetched.v[{{ lane }}];
#endfor
    }
    workgroupBarrier();
    if thread < TOKENS {
        var dots = vec3f();
#for stager in range(STAGERS)
        dots += partial_dots[thread * STAGERS + {{ stager }}u];
#endfor
        let gates = decode_gates(fetched.gates, head);
        let units = {{ "1.0 / sqrt(dots.xy + %r)" % NORMALIZE_EPS if NORMALIZES else "vec2(1.0)" }};
        factors[thread] = Factors(exp(gates.x), gates.y, {{ SCALE }} * units.x, units.y, dots.z);
    }
    workgroupBarrier();
}

fn scan(group: u32, thread: u32, is_valid: bool) {
    let head = group / BLOCKS % VALUE_HEADS;
    let first_column = group % BLOCKS * COLUMNS;
    let part = thread / COLUMNS;
    let lane = thread % COLUMNS;
    let bounds = span_of(group / GROUPS_PER_SEQUENCE);
    let span = checked(bounds, is_valid);
    let stop = bounds.start + bounds.length;
    let cell = (head * KEY_DIM + part * ROWS) * VALUE_DIM + first_column + lane;
    let in_state = first_column + lane < VALUE_DIM;
    var fetched = fetch(bounds.start, stop, head, first_column, thread);

#for quad in range(quads)
    var state{{ quad }} = vec4f();
#endfor
#macro each_row()
#for row in range(ROWS)
#set line = caller("state%d.%s" % (row // 4, "xyzw"[row % 4]), "cell + %du * VALUE_DIM" % row) | trim
        {{ line if (PARTS - 1) * ROWS + row < KEY_DIM else "if part * ROWS + %du < KEY_DIM { %s }" % (row, line) }}
#endfor
#endmacro
    if in_state && span.reads >= 0 {
#call(value, at) each_row()
        {{ value }} = load_state(u32(span.reads), {{ at }});
#endcall
    }

    for (var first = bounds.start; first < stop; first += TOKENS) {
        stage(fetched, head, thread);
        fetched = fetch(first + TOKENS, stop, head, first_column, thread);
        let count = min(TOKENS, stop - first);
        for (var token = 0u; token < count; token++) {
            let row = token * QUADS + part * (ROWS / 4u);
            var by_q = vec4f();
            var by_k = vec4f();
#for quad in range(quads)
            let k{{ quad }} = staged_k[row + {{ quad }}u];
            by_q = fma(staged_q[row + {{ quad }}u], state{{ quad }}, by_q);
#if CORRECTS
            by_k = fma(k{{ quad }}, state{{ quad }}, by_k);
#endif
#endfor
            // Two sets, as some threads start the next token while others still read.
            let sums = token % 2u * THREADS + lane;
            partial_sums[sums + part * COLUMNS] = vec2(dot(by_q, vec4(1.0)), dot(by_k, vec4(1.0)));
            let factor = factors[token];
            let v = staged_values[token * COLUMNS + lane];
            workgroupBarrier();
            let products = factor.decay * ({% for other in range(PARTS) %}{{ " + " if other }}partial_sums[sums + {{ other }}u * COLUMNS]{% endfor %});
            let update = factor.k * factor.beta * (v - factor.k * products.y);
#for quad in range(quads)
            state{{ quad }} = fma(k{{ quad }}, vec4(update), factor.decay * state{{ quad }});
#endfor
            if part == 0u {
                staged_values[token * COLUMNS + lane] = factor.q * fma(factor.q_dot_k, update, products.x);
            }
        }
        workgroupBarrier();
        let at = 4u * thread;
        if at / COLUMNS < count && first_column + at % COLUMNS < VALUE_DIM {
            let values = vec4(staged_values[at], staged_values[at + 1u], staged_values[at + 2u], staged_values[at + 3u]);
            store_output(span, first + at / COLUMNS, head, first_column + at % COLUMNS, values);
        }
    }

    if in_state {
#call(value, at) each_row()
        store_state(span, {{ at }}, {{ value }});
#endcall
    }
}
