// dst[entry(corner)] += weight(corner) * grad[point, level]
//
// Adjacent threads take the features of a cell's two sides along x, so their atomics mostly share one 32-byte sector.
// All points see one GROUP of levels, which fits in L2, before the next. The first `replicated` values, which are heavily
// contended, go to one of the REPLICAS rows of `replicas`.
#include "cells.wgsl"
#from "grid_functions.wgsl" import grid_functions with context
{{ grid_functions("grid", PIECE, false) }}
#set grid = PIECE.part

const FEATURES = {{ grid.features }}u;
const TILE = POINTS * STEPS;

fn add(group: u32, at: u32, value: f32) {
#if replicas
    if at < params.replicated {
        replicas_add(group % REPLICAS * params.replicated + at, value);
        return;
    }
#endif
    dst_add({{ PIECE.start }}u + at, value);
}

fn run(group: u32, thread: u32) {
    let tiles = (params.count + TILE - 1u) / TILE;
    let feature = thread % FEATURES;
    let side = thread / FEATURES % SIDES;
    let index = group / tiles * GROUP + thread / (FEATURES * SIDES) % GROUP;
    if index >= {{ grid.levels }}u {
        return;
    }
    let level = grid_level(index);
    let first = group % tiles * TILE;
    let end = min(first + TILE, params.count);
    for (var point = first + thread / (FEATURES * SIDES * GROUP); point < end; point += POINTS) {
        let upstream = grad_load(point * WIDTH + {{ PIECE.column }}u + index * FEATURES + feature);
        let cell = grid_cell(point, level);
        if !is_nan(cell.nan_or_zero) {
#for corner in range(0, 2 ** grid.dims if SIDES == 2 else 1, 2)
            add(group, entry_of(cell, {{ corner }}u | side) * FEATURES + feature,
                upstream * weight_of(cell, {{ corner }}u | side));
#endfor
        }
    }
}
