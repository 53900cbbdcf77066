// dst[entry(corner)] += weight(corner) * grad[point, level]
//
// Adjacent threads take the features of a cell's two sides along x, so their atomics mostly share one 32-byte sector.
// All points see one GROUP of levels, which fits in L2, before the next. The first `replicated` values, which are heavily
// contended, go to one of the REPLICAS rows of `replicas`.
#include "cells.slang"
#from "grid_functions.slang" import grid_functions with context
{{ grid_functions("grid", PIECE, false) }}
#set grid = PIECE.part

static const uint FEATURES = {{ grid.features }};
static const uint CORNERS = {{ 2 ** grid.dims if SIDES == 2 else 1 }};
static const uint TILE = POINTS * STEPS;

[ForceInline] void add(uint group, uint at, float value) {
#if replicas
    if (at < params.replicated) {
        replicas_add(group % REPLICAS * params.replicated + at, value);
        return;
    }
#endif
    dst_add({{ PIECE.start }} + at, value);
}

void run(uint group, uint thread) {
    let tiles = (params.count + TILE - 1) / TILE;
    let feature = thread % FEATURES;
    let side = thread / FEATURES % SIDES;
    let index = group / tiles * GROUP + thread / (FEATURES * SIDES) % GROUP;
    if (index >= {{ grid.levels }}) return;
    let level = grid_level(index);
    let first = group % tiles * TILE;
    let end = min(first + TILE, params.count);
    for (uint point = first + thread / (FEATURES * SIDES * GROUP); point < end; point += POINTS) {
        let upstream = grad_load(point * WIDTH + {{ PIECE.column }} + index * FEATURES + feature);
        let cell = grid_cell(point, level);
        if (is_nan(cell.nan_or_zero)) continue;
        [ForceUnroll] for (uint corner = 0; corner < CORNERS; corner += 2) {
            add(group, cell.entry(corner | side) * FEATURES + feature, upstream * cell.weight(corner | side));
        }
    }
}
