// features[point, level] = Σ weight(corner) * table[entry(corner)]
//
// Time goes with the count of 32-byte sectors touched. Adjacent threads take a cell's two sides along x, whose entries
// mostly share a sector. Their sums meet in workgroup memory, and leave in chunks of four. All points see one GROUP of
// levels, which fits in L2, before the next.
#include "cells.slang"
#from "grid_functions.slang" import grid_functions with context
{{ grid_functions("grid", PIECE, true) }}
#set grid = PIECE.part

static const uint FEATURES = {{ grid.features }};
static const uint CORNERS = {{ 2 ** grid.dims if SIDES == 2 else 1 }};
static const uint TILE = POINTS * STEPS;
static const uint SPAN = GROUP * FEATURES;

groupshared float partials[SIDES][TILE * SPAN];

void run(uint group, uint thread) {
    let tiles = (params.count + TILE - 1) / TILE;
    let first_point = group % tiles * TILE;
    let first_level = group / tiles * GROUP;
    let side = thread % SIDES;
    let level = grid_level(first_level + thread / SIDES % GROUP);
    [ForceUnroll] for (uint step = 0; step < STEPS; step++) {
        let row = thread / SIDES + step * POINTS * GROUP;
        let cell = grid_cell(min(first_point + row / GROUP, params.count - 1), level);
        [ForceUnroll] for (uint first = 0; first < FEATURES; first += 4) {
            var sum = float4(cell.nan_or_zero);
            [ForceUnroll] for (uint corner = 0; corner < CORNERS; corner += 2) {
                sum += cell.weight(corner | side) * grid_values(cell.entry(corner | side), first);
            }
#for lane in range([grid.features, 4] | min)
            partials[side][row * FEATURES + first + {{ lane }}] = sum[{{ lane }}];
#endfor
        }
    }
    GroupMemoryBarrierWithGroupSync();
    for (uint at = 4 * thread; at < TILE * SPAN; at += 4 * THREADS) {
        let point = first_point + at / SPAN;
        let column = first_level * FEATURES + at % SPAN;
        if (point < params.count && column < {{ grid.width }}) {
            var sums = float4(0);
            [ForceUnroll] for (uint from = 0; from < SIDES; from++) {
                sums += float4(partials[from][at], partials[from][at + 1], partials[from][at + 2], partials[from][at + 3]);
            }
            features_store4(point * WIDTH + {{ PIECE.column }} + column, {{ grid.width }} - column, sums);
        }
    }
}
