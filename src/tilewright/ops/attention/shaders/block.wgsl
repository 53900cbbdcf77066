// What the attention shaders know of their work: a block of ROWS rows, and one split of the keys that those see.
// GQA heads are packed into the rows: row r is query r / GROUP of head r % GROUP.
//
// With pages, tiles start on a run of RUN keys, which lies in one page. A tile of one or two runs looks up their pages
// once, and any other does so for each key.
//
// k has DIM channels and v has V_DIM. In LATENT attention a key is k followed by v, and q's Q_DIM is their sum.
#include "math.wgsl"
#set RUNS = KEYS // RUN if table else 0

struct Block {
    batch_idx: u32,
    kv_head: u32,
    split: u32,
    first_row: u32,
    q_first: u32,
    q_len: u32,
    // With pages, the row of the block table instead, if the batch is packed.
    kv_first: u32,
    is_sequence: bool,
    has_rows: bool,
    // QUIET_NAN if a length is bad, and else 0. It is ORed into the results.
    nan_bits: u32,
    kv_start: i32,
    kv_len: i32,
    q_start: i32,
    start: i32,
    stop: i32,
}
// WGSL does not take a private variable for uniform, so what guards a barrier comes from `locate_block`'s result.
var<private> block: Block;

// Indices from BAD_PAGE up are never read.
const ABSENT = 0xffffffffu;
const BAD_PAGE = ABSENT - 1u;
const QUIET_NAN = 0x7fc00000u;
// The lse of a row that tensor cores leave to float32. It outweighs any other part in a merge, and so survives one.
const UNFINISHED = -LOWEST;

fn query_of(of_block: Block, row: u32) -> u32 {
    // Padding rows repeat the last query, and are not stored.
    return min((of_block.first_row + row) / GROUP, of_block.q_len - 1u);
}

fn head_of(row: u32) -> u32 {
    return block.kv_head * GROUP + (block.first_row + row) % GROUP;
}

// The index of a row's vector in q.
fn vector_of(row: u32) -> u32 {
    return (block.batch_idx * params.q_len + block.q_first + query_of(block, row)) * KV_HEADS * GROUP + head_of(row);
}

// A row keeps the keys from x up to, but not including, y.
fn keys_of(of_block: Block, row: u32) -> vec2i {
#if q_start
    let stop = of_block.q_start + i32(query_of(of_block, row)) + 1;
    return vec2i(max(of_block.kv_start, stop - i32(params.window)), min(stop, of_block.kv_len));
#elif CAUSAL
    let stop = of_block.kv_len - i32(of_block.q_len - query_of(of_block, row)) + 1;
    return vec2i(max(of_block.kv_start, max(stop, 0) - i32(params.window)), stop);
#else
    return vec2i(of_block.kv_start, of_block.kv_len);
#endif
}

fn visible_keys(row: u32) -> vec2i {
    return keys_of(block, row);
}

fn keeps4(first_row: u32, key: i32) -> vec4<bool> {
    let seen = array(visible_keys(first_row), visible_keys(first_row + 1u), visible_keys(first_row + 2u), visible_keys(first_row + 3u));
    let lows = vec4i(seen[0].x, seen[1].x, seen[2].x, seen[3].x);
    let highs = vec4i(seen[0].y, seen[1].y, seen[2].y, seen[3].y);
    return (vec4i(key) >= lows) & (vec4i(key) < highs);
}

#if q_offsets
#include "packed.wgsl"
#else
fn locate_rows(row_block: u32) -> Block {
    var found = Block();
    found.first_row = (params.row_blocks - 1u - row_block % params.row_blocks) * ROWS;
    found.batch_idx = row_block / params.row_blocks;
    found.q_len = params.q_len;
    found.is_sequence = true;
    found.has_rows = true;
    found.kv_len = i32(params.capacity);
#for length in (kv_start, kv_len, q_start) if length
    found.{{ length.name }} = {{ length.name }}_load(found.batch_idx);
    if bitcast<u32>(found.{{ length.name }}) > params.capacity {
        flag_fault();
        found.nan_bits = QUIET_NAN;
        found.{{ length.name }} = 0;
    }
#endfor
    return found;
}
#endif

// Sets `block`, and returns it. Heads vary fastest, as in memory. The last rows see the most keys, so they start first.
fn locate_block(group: u32) -> Block {
    let splits = {{ "params.splits" if SPLIT else "1u" }};
    var found = locate_rows(group / KV_HEADS / splits);
    found.kv_head = group % KV_HEADS;
    found.split = group / KV_HEADS % splits;
    var start = keys_of(found, 0u).x;
    let stop = keys_of(found, ROWS - 1u).y;
#if RUNS in (1, 2)
    start -= select(0, i32(u32(start) % RUN), start < stop);
#endif
    let tiles = (u32(max(stop - start, 0)) + KEYS - 1u) / KEYS;
    let split_size = (tiles + splits - 1u) / splits * KEYS;
    found.start = start + i32(found.split * split_size);
    found.stop = min(stop, found.start + i32(split_size));
    block = found;
    return found;
}

#if table
fn page_of(key: i32) -> i32 {
    if key >= block.stop {
        return -1;
    }
    return table_load((block.batch_idx + block.kv_first) * (params.capacity / PAGE) + u32(key) / PAGE);
}
#endif

struct Tile {
    first: i32,
    // Of its first run and its last.
    pages: vec2i,
}

fn tile_at(first: i32) -> Tile {
#if RUNS == 1
    return Tile(first, vec2i(page_of(first)));
#elif RUNS == 2
    return Tile(first, vec2i(page_of(first), page_of(first + i32(RUN))));
#else
    return Tile(first, vec2i());
#endif
}

// Whether a tile is known to have no page that is skipped or bad.
fn has_no_gaps(tile: Tile) -> bool {
#if RUNS in (1, 2)
    return all(bitcast<vec2u>(tile.pages) < vec2u(params.pool));
#else
    return {{ "false" if table else "true" }};
#endif
}

// Which vector of k and of v a tile's key is, or ABSENT, or BAD_PAGE.
fn key_offset(tile: Tile, index: u32) -> u32 {
    let key = tile.first + i32(index);
#if table
    let page = {{ "select(tile.pages.x, tile.pages.y, index >= RUN)" if RUNS <= 2 else "page_of(key)" }};
    let slot = u32(page) * PAGE + u32(key) % PAGE;
    let offset = select(select(BAD_PAGE, ABSENT, page == -1), slot * KV_HEADS + block.kv_head, bitcast<u32>(page) < params.pool);
#else
    let slot = block.batch_idx * params.capacity + block.kv_first + u32(key);
    let offset = slot * KV_HEADS + block.kv_head;
#endif
    return select(ABSENT, offset, key < block.stop);
}

fn scores4(qk: vec4f) -> vec4f {
#if SOFTCAP
    let s = qk * (params.scale / params.softcap);
    return params.softcap * vec4f(stable_tanh(s.x), stable_tanh(s.y), stable_tanh(s.z), stable_tanh(s.w));
#else
    return qk * params.scale;
#endif
}

fn is_readable(offset: u32) -> bool {
    return {{ "offset < BAD_PAGE" if table else "offset != ABSENT" }};
}

// One key's scores for four rows: LOWEST where a row masks it, and NaN where a row sees it on a bad page.
fn masked4(scores: vec4f, first_row: u32, tile: Tile, index: u32) -> vec4f {
    let offset = key_offset(tile, index);
    var bits = bitcast<vec4u>(scores);
#if table
    if offset == BAD_PAGE {
        flag_fault();
        bits |= vec4u(hidden_nan_bits());
    }
#endif
    return select(vec4f(LOWEST), bitcast<vec4f>(bits), keeps4(first_row, tile.first + i32(index)) & vec4(offset != ABSENT));
}

fn is_stored(row: u32) -> bool {
    return block.first_row + row < block.q_len * GROUP;
}

// The index of a row in lse.
fn result_of(row: u32) -> u32 {
#if DECODES and SPLIT
    return block.split * params.vectors + block.kv_first * KV_HEADS * GROUP + head_of(row);
#else
    return block.split * params.vectors + vector_of(row);
#endif
}

// Stores four channels of a row, from its row max, row sum and accumulator.
fn store_row(row: u32, channel: u32, keys_max: f32, keys_sum: f32, acc: vec4f) {
    if !is_stored(row) || channel >= V_DIM {
        return;
    }
    var row_max = keys_max;
    var row_sum = keys_sum;
    var result = acc;
#if sinks
    let sink = sinks_load(head_of(row));
    if block.split == 0u && block.is_sequence && bitcast<u32>(sink) != NEGATIVE_INFINITY_BITS {
        row_max = max(keys_max, sink);
        row_sum = row_sum * exp(keys_max - row_max) + exp(sink - row_max);
        result *= exp(keys_max - row_max);
    }
#endif
    let at = result_of(row);
    let divisor = select(row_sum, 1.0, is_zero(row_sum));
    out_store4(at * V_DIM + channel, V_DIM - channel, bitcast<vec4f>(bitcast<vec4u>(result / divisor) | vec4u(block.nan_bits)));
#if lse
    if channel == 0u {
        let lse_bits = select(bitcast<u32>(row_max + log(divisor)), NEGATIVE_INFINITY_BITS, is_zero(row_sum));
        lse_store(at, lse_bits | block.nan_bits);
    }
#endif
}
