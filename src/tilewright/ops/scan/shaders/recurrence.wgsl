// S = exp(log_decay) * S;  S += outer(k, beta * (v - k @ S));  out = SCALE * q @ S.  Unless it CORRECTS, k @ S is left out.
//
// A workgroup keeps COLUMNS columns of one value head's state in registers for a whole sequence, ROWS rows of one column
// to a thread. Tokens come through workgroup memory in chunks of TOKENS, each fetched while the one before is worked on.
// A token costs one barrier, since q and k both multiply the old state: q @ S_new = decay * q @ S + (q · k) * update.
// Without tensor cores the matmul form of a chunk saves no arithmetic.
//
// The shader that includes this sets SCALE, and QUERIES, KEYS and VALUES, which are operands of 8 lanes. It calls
// `scan`, and defines how memory is reached:
//   q_at(token, head), k_at(...), v_at(...)     where a head starts
//   load_gates(token, head) -> vec4f, and decode_gates(loaded), which gives log_decay and beta
//   load_state(slot, cell), store_state(span, cell, value)
//   store_output(span, token, head, column, values), for four columns; the others are in `staged_values`
#include "ops/_common/sequences.wgsl"
#set quads = ROWS // 4

// Threads that stage one token's q and k, and its v, eight channels each.
const KEY_STAGERS = PARTS * ROWS / 8u;
const VALUE_STAGERS = COLUMNS / 8u;
const BLOCKS = (VALUE_DIM + COLUMNS - 1u) / COLUMNS;
const GROUPS_PER_SEQUENCE = VALUE_HEADS * BLOCKS;

// A token's scalars. The factors that normalise q and k are applied to their products.
struct Factors {
    decay: f32,
    beta: f32,
    q: f32,
    k: f32,
    q_dot_k: f32,
}

// Nested, so that one bounds check serves a run of constant indices.
var<workgroup> staged_q: array<array<vec4f, ROWS / 4u>, TOKENS * PARTS>;
var<workgroup> staged_k: array<array<vec4f, ROWS / 4u>, TOKENS * PARTS>;
// v, and then the output in its place.
var<workgroup> staged_values: array<array<f32, COLUMNS>, TOKENS>;
var<workgroup> partial_dots: array<array<vec3f, KEY_STAGERS>, TOKENS>;
var<workgroup> factors: array<Factors, TOKENS>;
// Two sets, as some threads start the next token while others still read.
var<workgroup> partial_sums: array<array<array<vec2f, COLUMNS>, PARTS>, 2>;

fn staged_quad(token: u32, column: u32) -> vec4f {
    let row = &staged_values[token];
    return vec4((*row)[column], (*row)[column + 1u], (*row)[column + 2u], (*row)[column + 3u]);
}

// The built-in one may be several ULP off, always the same way, and a state is multiplied by it at every token.
fn precise_exp(x: f32) -> f32 {
    let bounded = clamp(x, -87.0, 88.0);
    let n = round(bounded * 1.4426950408889634);
    let r = fma(n, 2.1219444005469057e-4, fma(n, -0.693359375, bounded));
    let series = 0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r / 5040.0))));
    let result = ldexp(1.0 + fma(r * r, series, r), i32(n));
    return select(select(result, 0.0, x < -87.0), x, is_nan(x));
}

fn zero_if(is_outside: bool, values: Floats8) -> Floats8 {
    return Floats8(select(values[0], vec4f(), is_outside), select(values[1], vec4f(), is_outside));
}

fn stage(q: Floats8, k: Floats8, v: Floats8, gates: vec4f, thread: u32) {
    if thread < TOKENS * KEY_STAGERS {
#for half in range(2)
        staged_q[8u * thread / ROWS][8u * thread % ROWS / 4u + {{ half }}u] = q[{{ half }}];
        staged_k[8u * thread / ROWS][8u * thread % ROWS / 4u + {{ half }}u] = k[{{ half }}];
#endfor
        partial_dots[thread / KEY_STAGERS][thread % KEY_STAGERS] = vec3(dot8(q, q), dot8(k, k), dot8(q, k));
    }
    if thread < TOKENS * VALUE_STAGERS {
#for lane in range(8)
        staged_values[thread / VALUE_STAGERS][8u * (thread % VALUE_STAGERS) + {{ lane }}u] = v[{{ lane // 4 }}][{{ lane % 4 }}];
#endfor
    }
    let decoded = decode_gates(gates);
    let decay = precise_exp(decoded.x);
    workgroupBarrier();
    if thread < TOKENS {
        var dots = vec3f();
        for (var stager = 0u; stager < KEY_STAGERS; stager++) {
            dots += partial_dots[thread][stager];
        }
        let units = {{ "1.0 / sqrt(dots.xy + %r)" % NORMALIZE_EPS if NORMALIZES else "vec2(1.0)" }};
        factors[thread] = Factors(decay, decoded.y, {{ SCALE }} * units.x, units.y, dots.z);
    }
    workgroupBarrier();
}

fn scan(group: u32, thread: u32, is_valid: bool) {
    let head = group / BLOCKS % VALUE_HEADS;
    let key_head = {{ "head % HEADS" if TILED_HEADS else "head / (VALUE_HEADS / HEADS)" }};
    let first_column = group % BLOCKS * COLUMNS;
    let part = thread / COLUMNS;
    let lane = thread % COLUMNS;
    let bounds = span_of(group / GROUPS_PER_SEQUENCE);
    let span = checked(bounds, is_valid);
    let stop = bounds.start + bounds.length;
    let cell = (head * KEY_DIM + part * ROWS) * VALUE_DIM + first_column + lane;
    let in_state = first_column + lane < VALUE_DIM;

    // Fetches have no branch and are not decoded, so nothing waits for them. Those out of range repeat a valid one.
    let is_past_key = 8u * (thread % KEY_STAGERS) >= KEY_DIM;
    let is_past_value = first_column + 8u * (thread % VALUE_STAGERS) >= VALUE_DIM;
    let channel = select(8u * (thread % KEY_STAGERS), 0u, is_past_key);
    let column = select(first_column + 8u * (thread % VALUE_STAGERS), 0u, is_past_value);
    let last_token = max(stop, 1u) - 1u;
#macro fetch(declare, first)
#set key_token = "min(%s + thread / KEY_STAGERS %% TOKENS, last_token)" % first
    {{ declare }}next_q = {{ QUERIES.name }}_fetch8(q_at({{ key_token }}, key_head) + channel, KEY_DIM - channel);
    {{ declare }}next_k = {{ KEYS.name }}_fetch8(k_at({{ key_token }}, key_head) + channel, KEY_DIM - channel);
#set value_token = "min(%s + thread / VALUE_STAGERS %% TOKENS, last_token)" % first
    {{ declare }}next_v = {{ VALUES.name }}_fetch8(v_at({{ value_token }}, head) + column, VALUE_DIM - column);
    {{ declare }}next_gates = load_gates(min({{ first }} + thread % TOKENS, last_token), head);
#endmacro
{{ fetch("var ", "bounds.start") }}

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
        let q = zero_if(is_past_key, {{ QUERIES.name }}_decode8(next_q));
        let k = zero_if(is_past_key, {{ KEYS.name }}_decode8(next_k));
        stage(q, k, zero_if(is_past_value, {{ VALUES.name }}_decode8(next_v)), next_gates, thread);
#if not IS_STEP
{{ fetch("", "first + TOKENS") }}
#endif
        let count = min(TOKENS, stop - first);
        for (var token = 0u; token < count; token++) {
            var by_q = vec4f();
            var by_k = vec4f();
#for quad in range(quads)
            let k{{ quad }} = staged_k[token * PARTS + part][{{ quad }}];
            by_q = fma(staged_q[token * PARTS + part][{{ quad }}], state{{ quad }}, by_q);
#if CORRECTS
            by_k = fma(k{{ quad }}, state{{ quad }}, by_k);
#endif
#endfor
            partial_sums[token % 2u][part][lane] = vec2(dot(by_q, vec4(1.0)), dot(by_k, vec4(1.0)));
            let factor = factors[token];
            let v = staged_values[token][lane];
            workgroupBarrier();
            var products = vec2f();
#for other in range(PARTS)
            products += partial_sums[token % 2u][{{ other }}][lane];
#endfor
            products *= factor.decay;
            let update = factor.k * factor.beta * (v - factor.k * products.y);
#for quad in range(quads)
            state{{ quad }} = fma(k{{ quad }}, vec4(update), factor.decay * state{{ quad }});
#endfor
            if part == 0u {
                staged_values[token][lane] = factor.q * fma(factor.q_dot_k, update, products.x);
            }
        }
        workgroupBarrier();
        // Each thread stores what it staged, so the next chunk needs no barrier.
        let row = thread / VALUE_STAGERS;
        if row < count && !is_past_value {
            for (var at = column; at < min(column + 8u, VALUE_DIM); at += 4u) {
                store_output(span, first + row, head, at, staged_quad(row, at - first_column));
            }
        }
    }

    if in_state {
#call(value, at) each_row()
        store_state(span, {{ at }}, {{ value }});
#endcall
    }
}
