// features[point, level] = Σ weight(corner) * table[entry(corner)]
//
// Time goes with the count of 32-byte sectors touched. Adjacent threads take a cell's two sides along x, whose entries
// mostly share a sector. Their sums meet in workgroup memory, and leave in chunks of four. All points see one GROUP of
// levels, which fits in L2, before the next.
#include "cells.wgsl"
#from "grid_functions.wgsl" import grid_functions with context
{{ grid_functions("grid", PIECE, true) }}
#set grid = PIECE.part

const FEATURES = {{ grid.features }}u;
const TILE = POINTS * STEPS;
const SPAN = GROUP * FEATURES;

// By side, point and feature.
var<workgroup> partials: array<f32, SIDES * TILE * SPAN>;

fn run(group: u32, thread: u32) {
    let tiles = (params.count + TILE - 1u) / TILE;
    let first_point = group % tiles * TILE;
    let first_level = group / tiles * GROUP;
    let side = thread % SIDES;
    let level = grid_level(first_level + thread / SIDES % GROUP);
#for step in range(STEPS)
    {
        let row = thread / SIDES + {{ step }}u * POINTS * GROUP;
        let cell = grid_cell(min(first_point + row / GROUP, params.count - 1u), level);
#for first in range(0, grid.features, 4)
        var sum{{ first }} = vec4f(cell.nan_or_zero);
#for corner in range(0, 2 ** grid.dims if SIDES == 2 else 1, 2)
        sum{{ first }} += weight_of(cell, {{ corner }}u | side)
            * grid_values(entry_of(cell, {{ corner }}u | side), {{ first }}u);
#endfor
#endfor
#for feature in range(grid.features)
        partials[side * TILE * SPAN + row * FEATURES + {{ feature }}u] = sum{{ feature // 4 * 4 }}[{{ feature % 4 }}];
#endfor
    }
#endfor
    workgroupBarrier();
    for (var at = 4u * thread; at < TILE * SPAN; at += 4u * THREADS) {
        let point = first_point + at / SPAN;
        let column = first_level * FEATURES + at % SPAN;
        if point < params.count && column < {{ grid.width }}u {
            var sums = vec4f();
            for (var source = at; source < SIDES * TILE * SPAN; source += TILE * SPAN) {
                sums += vec4f(partials[source], partials[source + 1u], partials[source + 2u], partials[source + 3u]);
            }
            features_store4(point * WIDTH + {{ PIECE.column }}u + column, {{ grid.width }}u - column, sums);
        }
    }
}
