// All of a chunk's work that does not depend on the state, for one value head. chunks.wgsl has the formulas.
//
// Tensor cores give [Q; K] Kᵀ. Each row of the results is then x T for some x, which one thread finds by substitution.
#set PIECES = range((STEPS + 1) // 2)

// Lower logs give the same decay of 0, and no sum of these overflows.
const LEAST_LOG = -1.0e4;

// [Q; K], and then the products in its place.
var<workgroup> staged: array<vec4u, 2u * CHUNK * max(KEY_STRIDE, 9u)>;
var<workgroup> row_factors: array<f32, 2u * CHUNK>;
var<workgroup> logs: array<f32, CHUNK>;
var<workgroup> betas: array<f32, CHUNK>;

// The first token of a chunk, and how many its sequence has left. In a packed batch, sequence s has the chunks from
// `start / CHUNK + s` on, which leaves room for its last, partly filled one.
fn find_chunk(chunk: u32) -> vec2u {
#if offsets
    var index = 0u;
    for (var remaining = params.count; remaining > 1u; remaining -= remaining / 2u) {
        let middle = index + remaining / 2u;
        index = select(index, middle, u32(offsets_load(middle)) / CHUNK + middle <= chunk);
    }
    let span = span_of(index);
    let done = min(chunk - (span.start / CHUNK + index), span.length / CHUNK + 1u) * CHUNK;
#else
    let each = (params.tokens / params.count + CHUNK - 1u) / CHUNK;
    let span = span_of(chunk / each);
    let done = chunk % each * CHUNK;
#endif
    return vec2(span.start + done, max(span.length, done) - done);
}

// Four threads share a row of [Q; K], and this one has every fourth eight of its channels.
fn stage_vector(chunk: vec2u, head: u32, row: u32, sharer: u32, loaded: array<Floats8, {{ PIECES | length }}>) {
    let token = chunk.x + row % CHUNK;
    let exists = row % CHUNK < chunk.y;
    var largest = 0.0;
    var squares = 0.0;
#for piece in PIECES
    let is_kept{{ piece }} = exists && 8u * sharer + {{ 32 * piece }}u < KEY_DIM;
    let values{{ piece }} = Floats8({% for half in range(2) %}select(vec4f(), loaded[{{ piece }}][{{ half }}], is_kept{{ piece }}), {% endfor %});
    largest = max(largest, largest8(values{{ piece }}));
    squares += dot8(values{{ piece }}, values{{ piece }});
#endfor
#for bit in (1, 2)
    largest = max(largest, subgroupShuffleXor(largest, {{ bit }}u));
    squares += subgroupShuffleXor(squares, {{ bit }}u);
#endfor
    let scale = float16_scale(largest);
    if sharer == 0u {
        let unit = {{ "inverseSqrt(squares + %r)" % NORMALIZE_EPS if NORMALIZES else "1.0" }};
        row_factors[row] = select(1.0, {{ SCALE }}, row < CHUNK) * unit * inverse_power_of_two(scale);
    }
    let is_first_of_key = {{ "head < HEADS" if TILED_HEADS else "head % (VALUE_HEADS / HEADS) == 0u" }};
#for piece in PIECES
    if sharer + {{ 4 * piece }}u < OCTETS {
        let bits = operand_bits(values{{ piece }} * scale);
        staged[row * KEY_STRIDE + sharer + {{ 4 * piece }}u] = bits;
        if exists && is_first_of_key {
            scratch_store4(vector_at(token, head, row) + 4u * sharer + {{ 16 * piece }}u, 4u, bits);
        }
    }
#endfor
}

// Turns a row of products into one of D * Q Kᵀ, or of diag(beta) strictly_lower(D * K Kᵀ). Each decay is a sum of its
// own, since a difference of running sums would lose a weak decay that follows a strong one.
fn decay_row(row: u32) {
    let token = row % CHUNK;
    let own = row_factors[row] * select(betas[token], 1.0, row < CHUNK);
    var sum = 0.0;
    for (var quad = 7u; quad < 8u; quad--) {
        var weights = vec4f();
#for lane in (3, 2, 1, 0)
        weights[{{ lane }}] = exp(sum) * row_factors[CHUNK + 4u * quad + {{ lane }}u];
        sum += select(0.0, logs[4u * quad + {{ lane }}u], 4u * quad + {{ lane }}u <= token);
#endfor
        let at = row * 9u + quad;
        let is_kept = 4u * quad + vec4u(0u, 1u, 2u, 3u) + row / CHUNK <= vec4u(token);
        staged[at] = select(vec4u(), bitcast<vec4u>(bitcast<vec4f>(staged[at]) * weights * own), is_kept);
    }
}

fn solve_row(chunk: vec2u, head: u32, row: u32) {
    let token = row % CHUNK;
    var sums = vec2f();
    for (var other = 0u; other < CHUNK; other++) {
        sums += select(vec2(0.0, logs[other]), vec2(logs[other], 0.0), other <= token);
    }
    let decays = exp(vec3(sums, sums.x + sums.y));
    let written = decays.y * row_factors[row];
#for quad in range(8)
    var x{{ quad }} = bitcast<vec4f>(staged[token * 9u + {{ quad }}u]);
    x{{ quad }} = select(select(vec4f(), vec4(written), vec4u(0u, 1u, 2u, 3u) + {{ 4 * quad }}u == vec4(token)), x{{ quad }}, row < CHUNK);
#endfor
#for quad in range(7, -1, -1) if CORRECTS
#call mma.each("back", 4)
    let known = x{{ quad }}[3u - back];
#for earlier in range(quad + 1)
    x{{ earlier }} -= known * bitcast<vec4f>(staged[(CHUNK + {{ 4 * quad + 3 }}u - back) * 9u + {{ earlier }}u]);
#endfor
#endcall
#endfor
    var largest = 0.0;
#for octet in range(4)
    let values{{ octet }} = mul8(Floats8(x{{ 2 * octet }}, x{{ 2 * octet + 1 }}), Floats8({% for at in range(8) %}betas[{{ 8 * octet + at }}], {% endfor %}));
    largest = max(largest, largest8(values{{ octet }}));
#endfor
    let scale = float16_scale(largest);
    if token < chunk.y {
        let at = square_at(chunk.x + token, head, row);
#for octet in range(4)
        scratch_store4(at + {{ 4 * octet }}u, 4u, operand_bits(values{{ octet }} * scale));
#endfor
        scratch_store4(at + 16u, 4u, bitcast<vec4u>(vec4(decays.x * row_factors[row], inverse_power_of_two(scale), decays.z, 0.0)));
    }
}

fn run(dispatched: u32, thread: u32) {
    let head = in_launch(dispatched) % VALUE_HEADS;
    let chunk = find_chunk(in_launch(dispatched) / VALUE_HEADS);
    if chunk.y == 0u {
        return;
    }
    // Loads have no branch, so none waits for another. Those out of range repeat a valid one.
    let loaded_gates = load_gates(chunk.x + min(thread % CHUNK, chunk.y - 1u), head);
    for (var first = 0u; first < CHUNK; first += THREADS / 4u) {
        let row = (first + thread / 4u) % CHUNK;
        let token = chunk.x + min(row, chunk.y - 1u);
#for piece in PIECES
        let channel{{ piece }} = min(thread % 4u + {{ 4 * piece }}u, (KEY_DIM - 1u) / 8u) * 8u;
#endfor
#for name, x in ("q", QUERIES), ("k", KEYS)
        let {{ name }} = array({% for piece in PIECES %}{{ x.name }}_load8({{ name }}_at(token, key_head_of(head)) + channel{{ piece }}, KEY_DIM - channel{{ piece }}), {% endfor %});
#endfor
        stage_vector(chunk, head, row, thread % 4u, q);
        stage_vector(chunk, head, CHUNK + row, thread % 4u, k);
    }
    if thread < CHUNK {
        let gates = select(vec2f(), decode_gates(loaded_gates), thread < chunk.y);
        logs[thread] = select(max(gates.x, LEAST_LOG), gates.x, is_nan(gates.x));
        betas[thread] = gates.y;
    }
    workgroupBarrier();
    var products = array(Sums(), Sums());
#call mma.by_subgroup("own", 4, "thread / LANES")
#call mma.each("step", STEPS)
    let left = {{ mma.load_left("staged", "16u * own * KEY_STRIDE + 2u * step", KEY_STRIDE) }};
#call mma.each("n", 2)
    let right = {{ mma.load_right("staged", "(CHUNK + 16u * n) * KEY_STRIDE + 2u * step", KEY_STRIDE, transposed=true) }};
    products[n] = multiply_add(left, right, products[n]);
#endcall
#endcall
#endcall
    workgroupBarrier();
#call mma.by_subgroup("own", 4, "thread / LANES")
#call mma.each("n", 2)
    {{ mma.store_sums("staged", "144u * own + 4u * n", 9, "products[n]") | trim }}
#endcall
#endcall
    workgroupBarrier();
    for (var row = thread; row < 2u * CHUNK; row += THREADS) {
        decay_row(row);
    }
    workgroupBarrier();
    for (var row = thread; row < 2u * CHUNK; row += THREADS) {
        solve_row(chunk, head, row);
    }
}
