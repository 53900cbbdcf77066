// Prefill on tensor cores, for ROWS rows in tiles of KEYS keys. SUBGROUPS_M subgroups split the rows, whose queries stay in
// registers. SUBGROUPS_N split a tile's keys for the scores, and then the channels for the output.
//
// Only memory tells which row a tile's value is in, so scores pass through it, and SHARERS threads take each row's softmax.
// Rescaling the output must pass through it too. So probabilities are relative to an `anchor` that lags the row max, and
// moves only when they would overflow float16.
//
// Operands become float16 as they are, and are measured on the way. Rows for which that was not good enough are marked
// UNFINISHED, and prefill.wgsl then takes them in float32. So are those near a NaN, an infinity or a missing page.
#include "limits.wgsl"
#include "block.wgsl"
#import "matrices.wgsl" as mma with context
{{ mma.definitions() }}
#set STEPS, TILES_M, KEY_TILES = (DIM + 15) // 16, ROWS // 16 // SUBGROUPS_M, KEYS // 16 // SUBGROUPS_N
#set V_TILES = (V_DIM + 16 * SUBGROUPS_N - 1) // (16 * SUBGROUPS_N)
#set SHARERS = THREADS // ROWS
#set OCTETS = range(KEYS // 8 // SHARERS)
#set K_STRIDE, V_STRIDE = 2 * STEPS + 1, 2 * V_TILES + 1
{# A row has its scores and then its probabilities. Two threads that share it read neighbouring elements. #}
#set S_STRIDE = 3 * KEYS // 32 * 4 + 2
#set K_OCTETS, V_OCTETS = 2 * STEPS, 2 * V_TILES * SUBGROUPS_N
#set Q_PIECES = range((K_OCTETS + SHARERS - 1) // SHARERS)
#set ROUNDS = (V_TILES + KEY_TILES - 1) // KEY_TILES

const SHARERS = {{ SHARERS }}u;
// e to this is just within float16.
const HEADROOM = 11.0;
// A probability or a value that is subnormal in float16 is off by up to 2^-25, which is 2^-9 of this.
const LEAST_OUTPUT = 1.0 / 65536.0;

// Each has a slab for each subgroup that it is split among. Tiles of keys, and of channels, go to the slabs in turn.
var<workgroup> staged_k: array<array<vec4u, {{ 16 * KEY_TILES * K_STRIDE }}>, SUBGROUPS_N>;
var<workgroup> staged_v: array<array<vec4u, {{ KEYS * V_STRIDE }}>, SUBGROUPS_N>;
var<workgroup> staged_rows: array<array<vec4u, {{ 16 * TILES_M * S_STRIDE }}>, SUBGROUPS_M>;
// One more than the first key of the last tile that moved an anchor.
var<workgroup> moved_at: atomic<u32>;
// The bits of the largest magnitude: of q and k, and of v.
var<workgroup> bounds: array<atomic<u32>, 2>;

fn measured(values: Floats8, bound: ptr<function, u32>) -> vec4u {
    let sizes = max(bitcast<vec4u>(values[0]) & vec4u(0x7fffffffu), bitcast<vec4u>(values[1]) & vec4u(0x7fffffffu));
    *bound = max(*bound, max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
    return operand_bits(values);
}

#macro across_row(value, combine)
#for bit in (1, 2, 4, 8) if bit < SHARERS
    {{ value }} = {{ combine % (value, "subgroupShuffleXor(%s, %du)" % (value, bit)) }};
#endfor
#endmacro

// Keys are staged so that the threads of a row, reading its scores side by side, each get eight consecutive ones.
fn k_line(key: u32) -> u32 {
    return key / (8u * SHARERS) * (8u * SHARERS) + (key / 4u % 2u * SHARERS + key / 8u % SHARERS) * 4u + key % 4u;
}

{# Calls back for each of this thread's pieces of a tile: eight channels of a key. #}
#macro pieces(octets)
#for pass in range((KEYS * octets + THREADS - 1) // THREADS)
    if {{ "true" if (pass + 1) * THREADS <= KEYS * octets else "thread < %du" % (KEYS * octets % THREADS) }} {
        let key = (thread + {{ pass * THREADS }}u) / {{ octets }}u;
        let octet = (thread + {{ pass * THREADS }}u) % {{ octets }}u;
{{ caller(pass) }}
    }
#endfor
#endmacro

#macro fetch(x, tile)
#set dim, octets = (DIM, K_OCTETS) if x == "k" else (V_DIM, V_OCTETS)
#call(pass) pieces(octets)
        let offset = key_offset({{ tile }}, key);
        let at = {{ tile }}.first + i32(key);
        {{ x }}_fetched[{{ pass }}] = Fetched_{{ x }}();
        if is_readable(offset) && at >= lowest && 8u * octet < {{ dim }}u {
            {{ x }}_fetched[{{ pass }}] = {{ x }}_fetch8(offset * {{ dim }}u + 8u * octet, {{ dim }}u - 8u * octet);
        }
#if table and x == "v"
        v_bound = select(v_bound, QUIET_NAN, !is_readable(offset) && at < block.stop);
#endif
#endcall
#endmacro

#macro stage_keys()
#call(pass) pieces(K_OCTETS)
        let line = k_line(key);
        let at = (line / 16u / SUBGROUPS_N * 16u + line % 16u) * {{ K_STRIDE }}u + octet;
        staged_k[line / 16u % SUBGROUPS_N][at] = measured(k_decode8(k_fetched[{{ pass }}]), &qk_bound);
#endcall
#endmacro

#for x in (k, v)
alias Fetched_{{ x.name }} = {{ "Floats8" if not x.aligned else "vec2u" if x.dtype == "float8_e4m3fn" else "vec4u" }};
#endfor

#set ROW_SLAB = "staged_rows[subgroup_m]"
#set SCORE_TILE = "m * %du + 4u * (n %% %du * SUBGROUPS_N + subgroup_n)" % (16 * S_STRIDE, KEY_TILES)

{# The output passes through the scores' place, KEYS channels a round. `statement` is for each tile of this round's. #}
#macro output_tiles(statement)
#call mma.each("m", TILES_M)
#call mma.each("n", V_TILES)
        if n / {{ KEY_TILES }}u == round {
{{ statement }}
        }
#endcall
#endcall
#endmacro

fn run(dispatched: u32, thread: u32) {
    let found = locate_block(in_launch(dispatched));
    if !found.has_rows {
        return;
    }
    let subgroup_m = thread / LANES / SUBGROUPS_N;
    {{ "let subgroup_n = thread / LANES % SUBGROUPS_N" if SUBGROUPS_N > 1 else "const subgroup_n = 0u" }};
    let row = thread / SHARERS;
    let sharer = thread % SHARERS;
    let own = &staged_rows[subgroup_m];
    let own_scores = row % {{ 16 * TILES_M }}u * {{ S_STRIDE }}u + sharer;
    let seen = vec2i(visible_keys(row).x, min(visible_keys(row).y, block.stop));
    let seen_by_all = vec2i(visible_keys(ROWS - 1u).x, min(visible_keys(0u).y, block.stop));
    let lowest = visible_keys(0u).x;

    var qk_bound = 0u;
    var v_bound = 0u;
    var k_fetched: array<Fetched_k, {{ (KEYS * K_OCTETS + THREADS - 1) // THREADS }}>;
    var v_fetched: array<Fetched_v, {{ (KEYS * V_OCTETS + THREADS - 1) // THREADS }}>;
    let opening = tile_at(found.start);
    var next = tile_at(found.start + i32(KEYS));
    var after_next = tile_at(found.start + 2 * i32(KEYS));
{{ fetch("k", "opening") }}
{{ fetch("v", "opening") }}

    if thread == 0u {
        atomicStore(&moved_at, 0u);
        atomicStore(&bounds[0], 0u);
        atomicStore(&bounds[1], 0u);
    }
    // The queries pass through the scores' place, 2 KEYS channels a round.
#for piece in Q_PIECES
    let channel{{ piece }} = 8u * (sharer + {{ piece * SHARERS }}u);
    let query{{ piece }} = q_load8(vector_of(row) * DIM + select(0u, channel{{ piece }}, channel{{ piece }} < DIM), max(DIM, channel{{ piece }}) - channel{{ piece }});
#endfor
    var queries: array<array<Left, {{ STEPS }}>, {{ TILES_M }}>;
#for round in Q_PIECES | batch(KEYS // 4 // SHARERS)
#set first_step = loop.index0 * KEYS // 8
#for piece in round
    (*own)[own_scores + {{ loop.index0 * SHARERS }}u] = select(vec4u(), measured(query{{ piece }}, &qk_bound), channel{{ piece }} < DIM);
#endfor
    workgroupBarrier();
#call mma.each("m", TILES_M)
#call mma.each("step", [KEYS // 8, STEPS - first_step] | min)
        queries[m][{{ first_step }}u + step] = {{ mma.load_left(ROW_SLAB, "m * %du + 2u * step" % (16 * S_STRIDE), S_STRIDE) }};
#endcall
#endcall
    workgroupBarrier();
#endfor
{{ stage_keys() }}
{{ fetch("k", "next") }}
    workgroupBarrier();

    var acc: array<array<Sums, {{ V_TILES }}>, {{ TILES_M }}>;
#call mma.each("m", TILES_M)
#call mma.each("n", V_TILES)
    acc[m][n] = Sums();
#endcall
#endcall
    var row_max = LOWEST;
    var anchor = LOWEST;
    var row_sums = vec4f();
    for (var first = found.start; first < found.stop; first += i32(KEYS)) {
        var products: array<array<Sums, {{ KEY_TILES }}>, {{ TILES_M }}>;
        // A declaration in a loop should zero them on each turn, but does not.
#call mma.each("m", TILES_M)
#call mma.each("n", KEY_TILES)
        products[m][n] = Sums();
#endcall
#endcall
#call mma.each("step", STEPS)
#call mma.each("n", KEY_TILES)
        let keys = {{ mma.load_right("staged_k[subgroup_n]", "n * %du + 2u * step" % (16 * K_STRIDE), K_STRIDE, transposed=true) }};
#call mma.each("m", TILES_M)
        products[m][n] = multiply_add(queries[m][step], keys, products[m][n]);
#endcall
#endcall
#endcall
#call mma.each("m", TILES_M)
#call mma.each("n", KEY_TILES)
        {{ mma.store_sums(ROW_SLAB, SCORE_TILE, S_STRIDE, "products[m][n]") | trim }}
#endcall
#endcall
        workgroupBarrier();

#for quad in range(2 * OCTETS | length)
        var scores_{{ quad }} = scores4(bitcast<vec4f>((*own)[own_scores + {{ quad * SHARERS }}u]));
#endfor
{{ stage_keys() }}
#call(pass) pieces(V_OCTETS)
        let at = key * {{ V_STRIDE }}u + octet / 2u / SUBGROUPS_N * 2u + octet % 2u;
        staged_v[octet / 2u % SUBGROUPS_N][at] = measured(v_decode8(v_fetched[{{ pass }}]), &v_bound);
#endcall
{{ fetch("k", "after_next") }}
{{ fetch("v", "next") }}
        next = after_next;
        after_next = tile_at(first + 3 * i32(KEYS));

        if first < seen_by_all.x || first + i32(KEYS) > seen_by_all.y {
            let keys = first + i32(8u * sharer) + vec4i(0, 1, 2, 3);
#for quad in range(2 * OCTETS | length)
#set keys = "keys + %d" % (quad // 2 * 8 * SHARERS + quad % 2 * 4)
            scores_{{ quad }} = select(vec4f(LOWEST), scores_{{ quad }}, ({{ keys }} >= vec4i(seen.x)) & ({{ keys }} < vec4i(seen.y)));
#endfor
        }
        var largest = vec4f(row_max);
#for quad in range(2 * OCTETS | length)
        largest = max(largest, scores_{{ quad }});
#endfor
        row_max = max4(largest);
{{ across_row("row_max", "max(%s, %s)") }}
        // A row that has seen no key has nothing to rescale. Neighbours move together, since they tend to follow soon.
        anchor = select(anchor, row_max, anchor == LOWEST);
        var rescale = 1.0;
        if subgroupAny(row_max - anchor > HEADROOM) {
            rescale = exp(anchor - row_max);
            anchor = row_max;
            row_sums *= rescale;
            atomicStore(&moved_at, u32(first) + 1u);
        }
        let shift = select(anchor, 0.0, anchor == LOWEST);
#for octet in OCTETS
        {
            let probs = Floats8(exp(scores_{{ 2 * octet }} - shift), exp(scores_{{ 2 * octet + 1 }} - shift));
            row_sums += probs[0] + probs[1];
            (*own)[own_scores + {{ KEYS // 4 + octet * SHARERS }}u] = operand_bits(probs);
        }
#endfor

        if workgroupUniformLoad(&moved_at) == u32(first) + 1u {
            for (var round = 0u; round < {{ ROUNDS }}u; round++) {
{{ output_tiles(mma.store_sums(ROW_SLAB, SCORE_TILE, S_STRIDE, "acc[m][n]")) }}
                workgroupBarrier();
                for (var quad = 0u; quad < KEYS / 4u; quad += SHARERS) {
                    (*own)[own_scores + quad] = bitcast<vec4u>(bitcast<vec4f>((*own)[own_scores + quad]) * rescale);
                }
                workgroupBarrier();
{{ output_tiles("acc[m][n] = %s;" % mma.load_sums(ROW_SLAB, SCORE_TILE, S_STRIDE)) }}
                workgroupBarrier();
            }
        }

#call mma.each("step", KEYS // 16)
        var probs: array<Left, {{ TILES_M }}>;
#call mma.each("m", TILES_M)
        probs[m] = {{ mma.load_left(ROW_SLAB, "m * %du + KEYS / 4u + 2u * step" % (16 * S_STRIDE), S_STRIDE) }};
#endcall
#call mma.each("n", V_TILES)
        let values = {{ mma.load_right("staged_v[subgroup_n]", "step * %du + 2u * n" % (16 * V_STRIDE), V_STRIDE) }};
#call mma.each("m", TILES_M)
        acc[m][n] = multiply_add(probs[m], values, acc[m][n]);
#endcall
#endcall
#endcall
    }

    atomicMax(&bounds[0], subgroupMax(qk_bound));
    atomicMax(&bounds[1], subgroupMax(v_bound));
    var row_sum = dot(row_sums, vec4f(1.0));
{{ across_row("row_sum", "%s + %s") }}
    let lag = exp(anchor - row_max);
    var size = 0.0;
    for (var round = 0u; round < {{ ROUNDS }}u; round++) {
{{ output_tiles(mma.store_sums(ROW_SLAB, SCORE_TILE, S_STRIDE, "acc[m][n]")) }}
        workgroupBarrier();
        for (var quad = 0u; quad < KEYS / 4u; quad += SHARERS) {
            let channel = round * KEYS + 4u * (quad + sharer);
            let values = bitcast<vec4f>((*own)[own_scores + quad]);
            size = select(size, max(size, max4(abs(values))), channel < V_DIM);
            store_row(row, channel, row_max, row_sum * lag, values * lag);
        }
        workgroupBarrier();
    }
{{ across_row("size", "max(%s, %s)") }}

    // What a subnormal in q loses is multiplied by k, and the reverse. Within this limit, a score is off by about 2^-12.
    let qk_limit = 16384.0 / max(abs(params.scale) * sqrt(f32(DIM)), 0.5);
    let largest_value = atomicLoad(&bounds[1]);
    let fits = atomicLoad(&bounds[0]) <= bitcast<u32>(qk_limit) && largest_value <= bitcast<u32>(65504.0f);
    let is_faint = row_max != LOWEST && size < LEAST_OUTPUT * max(bitcast<f32>(largest_value), 1.0);
    if sharer == 0u && is_stored(row) && found.start < found.stop && (!fits || is_faint) {
        lse_store(result_of(row), bitcast<u32>(UNFINISHED));
    }
}
