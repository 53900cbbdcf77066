// The product of two factors of any size, left (rows × depth) and right (columns × depth), as left × rightᵀ. Either
// may be stored transposed, and an absent right is all ones. The kernel that includes this defines
// `finish(sums, row, column)`, or if GATED `finish(gate, up, row, column)`, where right stacks gate over up.
//
// A workgroup of 2×2 subgroups takes a block of the result, and a span of the depth. Each subgroup keeps TALL × WIDE
// tiles in registers, so every operand that it loads serves several products. Slices of STEP depths pass through
// workgroup memory, where they are rounded to float16 and padded; the next is fetched while this one is multiplied.
#from "tiles.slang" import each_element, over, product with context
#include "matrices.slang"
#set tile = TRAITS.tile

static const uint BLOCK_ROWS = 2 * TALL * TILE;
static const uint BLOCK_LINES = 2 * WIDE * TILE;
static const uint BLOCK_COLUMNS = BLOCK_LINES / {{ 2 if GATED else 1 }};

// A staged slice lies as its factor does in memory, so that both move in whole units.
#set factors = (("left", left, LEFT_TRANSPOSED, 2 * TALL * tile), ("right", right, RIGHT_TRANSPOSED, 2 * WIDE * tile))
#for name, operand, transposed, lines in factors
#set NAME = name | upper
#set count = "params.rows" if name == "left" else "params.columns"
static const uint {{ NAME }}_UNITS = {{ (lines if transposed else STEP) // 8 }};
static const uint {{ NAME }}_STRIDE = {{ NAME }}_UNITS | 1;
static const uint {{ NAME }}_START =
    {{ 0 if name == "left" else "(LEFT_TRANSPOSED ? STEP : BLOCK_ROWS) * LEFT_STRIDE" }};

[ForceInline] uint4 {{ name }}_unit(uint unit, uint first_line, uint first_depth) {
    let outer = unit / {{ NAME }}_UNITS;
    let inner = unit % {{ NAME }}_UNITS * 8;
    let depth = first_depth + {{ "outer" if transposed else "inner" }};
#if GATED and name == "right"
    // Tiles of gate and of up alternate, so that a subgroup holds both of a pair.
    let line = first_line + outer / (2 * TILE) * TILE + outer % TILE;
    let stored_line = line + outer / TILE % 2 * params.columns;
#else
    let line = first_line + {{ "inner" if transposed else "outer" }};
    let stored_line = line;
#endif
    if (line >= {{ count }} || depth >= params.depth) return uint4(0);
#if not operand
    return uint4(pack_float16(float2(1.0)));
#elif transposed
    return {{ name }}_load_halves(depth * {{ count }} + line, {{ count }} - line);
#else
    return {{ name }}_load_halves(stored_line * params.depth + depth, params.depth - depth);
#endif
}

[ForceInline] {{ name | capitalize }} {{ name }}_tile(uint line_tile, uint depth_tile) {
#set outer, inner = ("depth_tile", "line_tile") if transposed else ("line_tile", "depth_tile")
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
#for name, operand, transposed, lines in factors
    {{ over("turn", -(-lines * STEP // 8 // THREADS)) }} {
        let unit = turn * THREADS + thread;
        if ({{ "unit < %d" % (lines * STEP // 8) if lines * STEP // 8 % THREADS else "true" }}) {
            {{ caller(name, name | upper) | trim }}
        }
    }
#endfor
#endmacro

#macro fetch(depth)
#call(name, NAME) each_unit()
    next_{{ name }}[turn] = {{ name }}_unit(unit, first_{{ name }}, {{ depth }});
#endcall
#endmacro

void run(uint group, uint thread) {
    if (!prepare_matrices(thread)) return;
    let first_left = group % params.row_blocks * BLOCK_ROWS;
    let first_right = group / params.row_blocks % params.column_blocks * BLOCK_COLUMNS;
    let start = group / params.row_blocks / params.column_blocks * params.span;
    let stop = start + min(params.span, params.depth - start);
    let top = subgroup_index() / 2 * TALL;
    let side = subgroup_index() % 2 * WIDE;

    Sums sums[TALL][WIDE];
    {{ over("i", TALL) }} {{ over("j", WIDE) }} sums[i][j] = filled_sums(0);
#for name, operand, transposed, lines in factors
    uint4 next_{{ name }}[{{ -(-lines * STEP // 8 // THREADS) }}];
#endfor
    {{ fetch("start") }}
    for (uint depth = start; depth < stop; depth += STEP) {
#call(name, NAME) each_unit()
        let at = {{ NAME }}_START + unit / {{ NAME }}_UNITS * {{ NAME }}_STRIDE + unit % {{ NAME }}_UNITS;
        stage[at] = next_{{ name }}[turn];
#endcall
        GroupMemoryBarrierWithGroupSync();
        {{ fetch("depth + STEP") }}
        {{ product("sums", TALL, WIDE, STEP // tile, "left_tile(top + i, k)", "right_tile(side + j, k)") }}
        GroupMemoryBarrierWithGroupSync();
    }

    {{ over("i", TALL) }} {{ over("j", WIDE // 2 if GATED else WIDE) }} {
        let row = first_left + (top + i) * TILE;
        let column = first_right + (side{{ " / 2" if GATED }} + j) * TILE;
        if (row < params.rows && column < params.columns) {
            finish({{ "sums[i][2 * j], sums[i][2 * j + 1]" if GATED else "sums[i][j]" }}, row, column);
        }
    }
}
