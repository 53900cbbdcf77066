// A GEMM on cooperative matrices: left (rows × K) times right (columns × K) transposed, of any size. Either may be
// stored transposed, and an absent right is all ones. The kernel that includes this defines its epilogue,
// `finish(sums, row, column)`, or if GATED `finish(gate, up, row, column)`, where right stacks gate over up.
//
// A workgroup of 2×2 subgroups takes a block of the result, and one split of K. Each subgroup keeps TILES_M × TILES_N
// accumulators in registers, so every fragment that it loads serves several MMAs. Stages of BLOCK_K pass through
// workgroup memory, where they are rounded to float16 and padded; the next is fetched while this one is multiplied.
#from "tiles.slang" import each_element, matmul, over with context
#include "matrices.slang"
#set tile = TRAITS.tile

static const uint BLOCK_M = 2 * TILES_M * TILE;
static const uint BLOCK_N = 2 * TILES_N * TILE;
static const uint BLOCK_OUTPUTS = BLOCK_N / {{ 2 if GATED else 1 }};

// A stage lies as its operand does in memory, so that both move in whole units.
#set operands = (("left", left, LEFT_TRANSPOSED, 2 * TILES_M * tile), ("right", right, RIGHT_TRANSPOSED, 2 * TILES_N * tile))
#for name, operand, transposed, size in operands
#set NAME = name | upper
#set count = "params.rows" if name == "left" else "params.columns"
static const uint {{ NAME }}_UNITS = {{ (size if transposed else BLOCK_K) // 8 }};
static const uint {{ NAME }}_STRIDE = {{ NAME }}_UNITS | 1;
static const uint {{ NAME }}_START =
    {{ 0 if name == "left" else "(LEFT_TRANSPOSED ? BLOCK_K : BLOCK_M) * LEFT_STRIDE" }};

[ForceInline] uint4 {{ name }}_unit(uint unit, uint first, uint first_k) {
    let outer = unit / {{ NAME }}_UNITS;
    let inner = unit % {{ NAME }}_UNITS * 8;
    let k = first_k + {{ "outer" if transposed else "inner" }};
#if GATED and name == "right"
    // Tiles of gate and of up alternate, so that a subgroup holds both of a pair.
    let index = first + outer / (2 * TILE) * TILE + outer % TILE;
    let stored_index = index + outer / TILE % 2 * params.columns;
#else
    let index = first + {{ "inner" if transposed else "outer" }};
    let stored_index = index;
#endif
    if (index >= {{ count }} || k >= params.k) return uint4(0);
#if not operand
    return uint4(pack_float16(float2(1.0)));
#elif transposed
    return {{ name }}_load_halves(k * {{ count }} + index, {{ count }} - index);
#else
    return {{ name }}_load_halves(stored_index * params.k + k, params.k - k);
#endif
}

[ForceInline] {{ name | capitalize }} {{ name }}_tile(uint tile_index, uint k_tile) {
#set outer, inner = ("k_tile", "tile_index") if transposed else ("tile_index", "k_tile")
    let at = {{ NAME }}_START + {{ outer }} * TILE * {{ NAME }}_STRIDE + {{ inner }} * TILE_UNITS;
    return staged_{{ name }}{{ "_transposed" if transposed == (name == "left") }}(at, {{ NAME }}_STRIDE);
}
#endfor

// Adds the bias of each column, counted from `first`.
[ForceInline] Sums with_bias(Sums sums, uint column, uint first) {
    var result = sums;
#if bias is defined and bias
    let own = own_places();
#call(element) each_element()
        result{{ element }} += bias_load(first + min(column + uint(own{{ element }}) % TILE, params.columns - 1));
#endcall
#endif
    return result;
}

#macro each_unit()
#for name, operand, transposed, size in operands
    {{ over("step", -(-size * BLOCK_K // 8 // THREADS)) }} {
        let unit = step * THREADS + thread;
        if ({{ "unit < %d" % (size * BLOCK_K // 8) if size * BLOCK_K // 8 % THREADS else "true" }}) {
            {{ caller(name, name | upper) | trim }}
        }
    }
#endfor
#endmacro

#macro fetch(k)
#call(name, NAME) each_unit()
    next_{{ name }}[step] = {{ name }}_unit(unit, first_{{ name }}, {{ k }});
#endcall
#endmacro

void run(uint group, uint thread) {
    if (!prepare_matrices(thread)) return;
    let first_left = group % params.row_blocks * BLOCK_M;
    let first_right = group / params.row_blocks % params.column_blocks * BLOCK_OUTPUTS;
    let start = group / params.row_blocks / params.column_blocks * params.k_per_split;
    let stop = start + min(params.k_per_split, params.k - start);
    let top = subgroup_index() / 2 * TILES_M;
    let side = subgroup_index() % 2 * TILES_N;

    Sums sums[TILES_M][TILES_N];
    {{ over("i", TILES_M) }} {{ over("j", TILES_N) }} sums[i][j] = filled_sums(0);
#for name, operand, transposed, size in operands
    uint4 next_{{ name }}[{{ -(-size * BLOCK_K // 8 // THREADS) }}];
#endfor
    {{ fetch("start") }}
    for (uint first_k = start; first_k < stop; first_k += BLOCK_K) {
#call(name, NAME) each_unit()
        let at = {{ NAME }}_START + unit / {{ NAME }}_UNITS * {{ NAME }}_STRIDE + unit % {{ NAME }}_UNITS;
        stage[at] = next_{{ name }}[step];
#endcall
        GroupMemoryBarrierWithGroupSync();
        {{ fetch("first_k + BLOCK_K") }}
        {{ matmul("sums", TILES_M, TILES_N, BLOCK_K // tile, "left_tile(top + i, k)", "right_tile(side + j, k)") }}
        GroupMemoryBarrierWithGroupSync();
    }

    {{ over("i", TILES_M) }} {{ over("j", TILES_N // 2 if GATED else TILES_N) }} {
        let row = first_left + (top + i) * TILE;
        let column = first_right + (side{{ " / 2" if GATED }} + j) * TILE;
        if (row < params.rows && column < params.columns) {
            finish({{ "sums[i][2 * j], sums[i][2 * j + 1]" if GATED else "sums[i][j]" }}, row, column);
        }
    }
}
