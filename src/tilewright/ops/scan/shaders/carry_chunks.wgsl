// Carries 32 columns of one value head's state through a sequence's chunks. chunks.wgsl has the formulas.
//
// Threads hold every value, in float32, and tensor cores only make products, which come back through workgroup memory.
// A subgroup has eight columns, and its lanes split their rows. So it can scale them for float16 by their true maximum.
#set TOKEN_TURNS, KEY_TURNS = (32 + MATRIX.lanes - 1) // MATRIX.lanes, (16 * STEPS + MATRIX.lanes - 1) // MATRIX.lanes
#set VECTOR_TURNS, SQUARE_TURNS = (128 * STEPS + THREADS - 1) // THREADS, 256 // THREADS

const COLUMNS = 32u;
const PARTS = THREADS / COLUMNS;
const BLOCKS = (VALUE_DIM + COLUMNS - 1u) / COLUMNS;
const GROUPS_PER_SEQUENCE = VALUE_HEADS * BLOCKS;
const KEY_ROWS = 8u * OCTETS;

// K lies first, for the whole chunk. Q and the state follow, and once those are used, the rest takes their place.
const STATE_AT = 2u * CHUNK * KEY_STRIDE;
const PRODUCTS = CHUNK * KEY_STRIDE;
const SQUARES = PRODUCTS + 2u * CHUNK * 9u;
const VALUES_AT = max(SQUARES + 2u * CHUNK * 5u, PRODUCTS + KEY_ROWS * 9u);
var<workgroup> staged: array<vec4u, max(STATE_AT + KEY_ROWS * 5u, VALUES_AT + CHUNK * 5u)>;

fn products_of(row: u32, subgroup: u32) -> Floats8 {
    let at = PRODUCTS + row * 9u + 2u * subgroup;
    return Floats8(bitcast<vec4f>(staged[at]), bitcast<vec4f>(staged[at + 1u]));
}

{# Stages `rows` rows as a right operand, and defines `<values>_factor`, which undoes their scale. #}
#macro stage_right(values, turns, rows, at)
    var {{ values }}_size = 0.0;
#call mma.each("turn", turns)
    {{ values }}_size = max({{ values }}_size, largest8({{ values }}[turn]));
#endcall
    let {{ values }}_scale = float16_scale(subgroupMax({{ values }}_size));
    let {{ values }}_factor = inverse_power_of_two({{ values }}_scale);
#call mma.each("turn", turns)
    if lane + turn * LANES < {{ rows }} {
        staged[{{ at }} + (lane + turn * LANES) * 5u + subgroup] = operand_bits({{ values }}[turn] * {{ values }}_scale);
    }
#endcall
#endmacro

{# Adds a step of 16 to `sums`, which are this subgroup's two tiles. #}
#macro multiply(left, right_at)
    let left = {{ left }};
#call mma.each("n", 2)
    sums[n] = multiply_add(left, {{ mma.load_right("staged", right_at ~ " + step * 80u + 2u * n", 5) }}, sums[n]);
#endcall
#endmacro

#macro store_products(tile)
#call mma.each("n", 2)
    {{ mma.store_sums("staged", "PRODUCTS + %s * 144u + 4u * n" % tile, 9, "sums[n]") | trim }}
#endcall
#endmacro

{# Fetches have no branch, so nothing waits for them. Those out of range repeat a valid one. #}
#macro fetch(first)
#call mma.each("turn", VECTOR_TURNS)
    let row = (thread + turn * THREADS) / OCTETS % (2u * CHUNK);
    let token = min({{ first }} + row % CHUNK, stop - 1u);
    next_vectors[turn] = scratch_load4(vector_at(token, head, row) + (thread + turn * THREADS) % OCTETS * 4u, 4u);
#endcall
#call mma.each("turn", SQUARE_TURNS)
    let row = (thread + turn * THREADS) / 4u;
    next_squares[turn] = scratch_load4(square_at(min({{ first }} + row % CHUNK, stop - 1u), head, row) + thread % 4u * 4u, 4u);
#endcall
#call mma.each("turn", TOKEN_TURNS)
    let token = min({{ first }} + (lane + turn * LANES) % CHUNK, stop - 1u);
    next_values[turn] = {{ VALUES.name }}_fetch8(v_at(token, head) + read_column, VALUE_DIM - read_column);
    next_gates[turn] = array(scratch_load4(square_at(token, head, 0u) + 16u, 4u), scratch_load4(square_at(token, head, CHUNK) + 16u, 4u));
#endcall
#endmacro

fn scan(group: u32, thread: u32, is_valid: bool) {
    let head = group / BLOCKS % VALUE_HEADS;
    let subgroup = thread / LANES;
    let lane = thread % LANES;
    let first_column = group % BLOCKS * COLUMNS;
    let column = first_column + 8u * subgroup;
    let read_column = select(0u, column, column < VALUE_DIM);
    let bounds = span_of(group / GROUPS_PER_SEQUENCE);
    let span = checked(bounds, is_valid);
    let stop = bounds.start + bounds.length;
    let first_cell = head * KEY_DIM * VALUE_DIM + first_column;

    var next_vectors: array<vec4u, {{ VECTOR_TURNS }}>;
    var next_squares: array<vec4u, {{ SQUARE_TURNS }}>;
    var next_values: array<{{ "vec4u" if VALUES.aligned and VALUES.dtype != "float32" else "Floats8" }}, {{ TOKEN_TURNS }}>;
    var next_gates: array<array<vec4u, 2>, {{ TOKEN_TURNS }}>;
    if bounds.length > 0u {
{{ fetch("bounds.start") }}
    }

    // The state comes and goes through workgroup memory, so that neighbours touch neighbouring cells.
    for (var quad = thread; quad < KEY_ROWS * 8u; quad += THREADS) {
        var cells = vec4f();
#for at in range(4)
        if span.reads >= 0 && quad / 8u < KEY_DIM && first_column + quad % 8u * 4u + {{ at }}u < VALUE_DIM {
            cells[{{ at }}] = load_state(u32(span.reads), first_cell + quad / 8u * VALUE_DIM + quad % 8u * 4u + {{ at }}u);
        }
#endfor
        staged[PRODUCTS + quad + quad / 8u] = bitcast<vec4u>(cells);
    }
    workgroupBarrier();
    var state: array<Floats8, {{ KEY_TURNS }}>;
#call mma.each("turn", KEY_TURNS)
    state[turn] = products_of((lane + turn * LANES) % KEY_ROWS, subgroup);
#endcall

    // Rows past the sequence's end repeat its last token. Their values are zeroed, which leaves them no effect.
    for (var first = bounds.start; first < stop; first += CHUNK) {
        workgroupBarrier();
#call mma.each("turn", VECTOR_TURNS)
        let piece = thread + turn * THREADS;
        if piece < 2u * CHUNK * OCTETS {
            staged[((piece / OCTETS) ^ CHUNK) * KEY_STRIDE + piece % OCTETS] = next_vectors[turn];
        }
#endcall
{{ stage_right("state", KEY_TURNS, "KEY_ROWS", "STATE_AT") }}
        let squares = next_squares;
        let values = next_values;
        let gates = next_gates;
{{ fetch("first + CHUNK") }}
        workgroupBarrier();

        var sums = array(Sums(), Sums());
#call mma.by_subgroup("own", 4, "subgroup")
#call mma.each("step", STEPS)
{{ multiply(mma.load_left("staged", "(own ^ 2u) * 16u * KEY_STRIDE + 2u * step", KEY_STRIDE), "STATE_AT") }}
#endcall
#endcall
        workgroupBarrier();
#call mma.by_subgroup("own", 4, "subgroup")
{{ store_products("own") }}
#endcall
#call mma.each("turn", SQUARE_TURNS)
        staged[SQUARES + (thread + turn * THREADS) / 4u * 5u + thread % 4u] = squares[turn];
#endcall
        workgroupBarrier();

        var outputs: array<Floats8, {{ TOKEN_TURNS }}>;
        var residuals: array<Floats8, {{ TOKEN_TURNS }}>;
#call mma.each("turn", TOKEN_TURNS)
        let row = (lane + turn * LANES) % CHUNK;
        outputs[turn] = products_of(row, subgroup) * bitcast<f32>(gates[turn][0].x) * state_factor;
        residuals[turn] = Floats8();
        if first + row < stop {
            residuals[turn] = {{ VALUES.name }}_decode8(values[turn]);
#if CORRECTS
            residuals[turn] -= products_of(CHUNK + row, subgroup) * bitcast<f32>(gates[turn][1].x) * state_factor;
#endif
        }
#endcall
{{ stage_right("residuals", TOKEN_TURNS, "CHUNK", "VALUES_AT") }}
        workgroupBarrier();

        sums = array(Sums(), Sums());
#call mma.by_subgroup("own", 4, "subgroup")
#call mma.each("step", 2)
{{ multiply(mma.load_left("staged", "SQUARES + own * 80u + 2u * step", 5), "VALUES_AT") }}
#endcall
{{ store_products("own") }}
#endcall
        workgroupBarrier();

        var updates: array<Floats8, {{ TOKEN_TURNS }}>;
#call mma.each("turn", TOKEN_TURNS)
        let row = lane + turn * LANES;
        updates[turn] = Floats8();
        if row < CHUNK && first + row < stop {
            updates[turn] = products_of(CHUNK + row, subgroup) * bitcast<f32>(gates[turn][1].y) * residuals_factor;
            let output = outputs[turn] + products_of(row, subgroup) * bitcast<f32>(gates[turn][0].y) * residuals_factor;
#for half in range(2)
            if column + {{ 4 * half }}u < VALUE_DIM {
                store_output(span, first + row, head, column + {{ 4 * half }}u, output[{{ half }}]);
            }
#endfor
        }
#endcall
{{ stage_right("updates", TOKEN_TURNS, "CHUNK", "VALUES_AT") }}
        workgroupBarrier();

#call mma.by_subgroup("own", 4, "subgroup")
#call mma.each("round", (STEPS + 3) // 4)
#set tile = "min(4u * round + own, OCTETS / 2u - 1u)"
        if 4u * round + own < OCTETS / 2u {
            sums = array(Sums(), Sums());
#call mma.each("step", 2)
{{ multiply(mma.load_left("staged", "16u * step * KEY_STRIDE + 2u * " ~ tile, KEY_STRIDE, transposed=true), "VALUES_AT") }}
#endcall
{{ store_products(tile) }}
        }
#endcall
#endcall
        workgroupBarrier();
#call mma.each("turn", KEY_TURNS)
        state[turn] = state[turn] * bitcast<f32>(gates[0][0].z) + products_of((lane + turn * LANES) % KEY_ROWS, subgroup) * updates_factor;
#endcall
    }

    workgroupBarrier();
#call mma.each("turn", KEY_TURNS)
    if lane + turn * LANES < KEY_ROWS {
#for half in range(2)
        staged[PRODUCTS + (lane + turn * LANES) * 9u + 2u * subgroup + {{ half }}u] = bitcast<vec4u>(state[turn][{{ half }}]);
#endfor
    }
#endcall
    workgroupBarrier();
    for (var row = thread / COLUMNS; row < KEY_DIM && first_column + thread % COLUMNS < VALUE_DIM; row += PARTS) {
        let value = staged[PRODUCTS + row * 9u + thread % COLUMNS / 4u][thread % 4u];
        store_state(span, first_cell + row * VALUE_DIM + thread % COLUMNS, bitcast<f32>(value));
    }
}
