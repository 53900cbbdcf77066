// out[row, head] = x[row, head] @ w[head], from K inputs to N outputs. A workgroup owns ROWS × COLUMNS of one head.
//
// With `positions` it absorbs: w is K rows of `up`, and x's last ROPE channels are rotated and put first. Otherwise w
// is N rows of `up`, transposed, and any ROPE channels are the rotated key, put last. That *tail* has its own workgroup.
// With a block table, a row is a slot of the table, and a tile that lies wholly past `kv_len` is skipped.
//
// One row is a GEMV, whose threads split K. Otherwise a thread holds 4 × 4 results, and tiles pass through shared memory.
#include "limits.wgsl"
#if positions
#include "rotary.wgsl"
#endif

const TILES = (N + COLUMNS - 1u) / COLUMNS;
const PARTS = TILES + {{ "1u" if ROPE else "0u" }};
const QUADS = COLUMNS / 4u;
const ABSENT = 0xffffffffu;

// Which vector of x a row reads, or ABSENT.
fn vector_of(row: u32, head: u32) -> u32 {
    if row >= params.rows {
        return ABSENT;
    }
#if block_table
    let page = bitcast<u32>(block_table_load(row / PAGE));
    let is_live = page < params.pool && i32(row % params.capacity) < kv_len_load(row / params.capacity);
    return select(ABSENT, page * PAGE + row % PAGE, is_live);
#else
    return row * HEADS + head;
#endif
}

fn inputs4(vector: u32, k: u32) -> vec4f {
    if vector == ABSENT || k >= K {
        return vec4f();
    }
    return x_load4(vector * {{ "(K + ROPE)" if positions else "K" }} + k, K - k);
}

// Column i holds input k + i's weights for the four outputs from n on.
fn weights4(head: u32, k: u32, n: u32) -> mat4x4f {
    var block = mat4x4f();
    if k < K && n < N {
        let first = head * UP_ROWS + UP_FIRST;
#for lane in range(4)
#if positions
        if K % 4u == 0u || k + {{ lane }}u < K {
            block[{{ lane }}] = up_load4((first + k + {{ lane }}u) * N + n, N - n);
        }
#else
        block[{{ lane }}] = up_load4((first + min(n + {{ lane }}u, N - 1u)) * K + k, K - k);
#endif
#endfor
    }
    return {{ "block" if positions else "transpose(block)" }};
}

fn store_outputs(row: u32, head: u32, n: u32, values: vec4f) {
    if row < params.rows && n < N {
        out_store4((row * HEADS + head) * (N + ROPE) + {{ "ROPE + " if positions }}n, N - n, values);
    }
}

#if ROPE
fn tail(first_row: u32, head: u32, thread: u32) {
    let quads = (ROPE + 3u) / 4u;
    for (var task = thread; task < ROWS * quads; task += THREADS) {
        let row = first_row + task / quads;
        let channel = task % quads * 4u;
        let vector = vector_of(row, head);
        let at = (row * HEADS + head) * (N + ROPE) + channel;
        if vector != ABSENT {
#if positions
            out_store4(at, ROPE - channel, rotated4(vector * (K + ROPE) + K, channel, positions_load(row)));
#else
            out_store4(at + N, ROPE - channel, k_cache_load4(vector * ROPE + channel, ROPE - channel));
#endif
        }
#if new_table
        if head + channel + row % PAGE == 0u && row < params.rows {
            let page = block_table_load(row / PAGE);
            new_table_store(row / PAGE, select(select(-2, -1, page == -1), i32(row / PAGE), bitcast<u32>(page) < params.pool));
        }
#endif
    }
}
#endif

#if ROWS == 1
const SLICES = THREADS / QUADS;
var<workgroup> partials: array<vec4f, THREADS>;

fn multiply(row: u32, head: u32, first_column: u32, thread: u32) {
    // Neighbours read neighbouring weights.
    let quad = {{ "thread % QUADS" if positions else "thread / SLICES" }};
    let k_slice = {{ "thread / QUADS" if positions else "thread % SLICES" }};
    let vector = vector_of(row, head);
    var acc = vec4f();
#for first in range(0, K, 16 * THREADS // COLUMNS)
    acc += weights4(head, {{ first }}u + 4u * k_slice, first_column + 4u * quad) * inputs4(vector, {{ first }}u + 4u * k_slice);
#endfor
    partials[k_slice * QUADS + quad] = acc;
    for (var span = THREADS / 4u; span >= QUADS; span /= 4u) {
        workgroupBarrier();
        if thread < span {
            acc = (partials[thread] + partials[thread + span]) + (partials[thread + 2u * span] + partials[thread + 3u * span]);
            partials[thread] = acc;
        }
    }
    if thread < QUADS {
        store_outputs(row, head, first_column + 4u * thread, acc);
    }
}
#else
// 32 inputs, each with 16 quads of rows and 16 of columns. A line is rotated by its input, against bank conflicts.
var<workgroup> stage: array<vec4f, 1024>;

fn staged(input: u32, quad: u32) -> u32 {
    return input * 32u + (quad ^ (input / 4u));
}

fn multiply(first_row: u32, head: u32, first_column: u32, thread: u32) {
    // Each thread stages four inputs of one quad.
    let quad = thread / 8u;
    let input = thread % 8u * 4u;
    var vectors = vec4u();
    if quad < 16u {
        vectors = vec4u({% for lane in range(4) %}vector_of(first_row + 4u * quad + {{ lane }}u, head), {% endfor %});
    }
    var acc = mat4x4f();
    for (var first = 0u; first < K; first += 32u) {
        var block: mat4x4f;
        if quad < 16u {
            block = transpose(mat4x4f({% for lane in range(4) %}inputs4(vectors[{{ lane }}], first + input), {% endfor %}));
        } else {
            block = weights4(head, first + input, first_column + 4u * (quad - 16u));
        }
        workgroupBarrier();
#for lane in range(4)
        stage[staged(input + {{ lane }}u, quad)] = block[{{ lane }}];
#endfor
        workgroupBarrier();
        for (var line = 0u; line < 32u; line += 4u) {
#for step in range(4)
            {
                let rows = stage[staged(line, thread / 16u) + {{ 32 * step }}u];
                let columns = stage[staged(line, 16u + thread % 16u) + {{ 32 * step }}u];
                acc += mat4x4f({% for lane in range(4) %}rows[{{ lane }}] * columns, {% endfor %});
            }
#endfor
        }
    }
#for lane in range(4)
    store_outputs(first_row + thread / 16u * 4u + {{ lane }}u, head, first_column + thread % 16u * 4u, acc[{{ lane }}]);
#endfor
}
#endif

fn has_work(first_row: u32) -> bool {
#if block_table
    let key = first_row % params.capacity;
    return i32(key) < kv_len_load(first_row / params.capacity) || key + ROWS > params.capacity;
#else
    return true;
#endif
}

fn run(dispatched: u32, thread: u32) {
    let group = in_launch(dispatched);
    let part = group % PARTS;
    let head = group / PARTS % HEADS;
    let first_row = group / (PARTS * HEADS) * ROWS;
    if part < TILES && has_work(first_row) {
        multiply(first_row, head, part * COLUMNS, thread);
    }
#if ROPE
    if part == TILES {
        tail(first_row, head, thread);
    }
#endif
}
