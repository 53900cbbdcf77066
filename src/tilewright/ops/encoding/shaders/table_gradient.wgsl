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

{#
With no float atomics, an operand's own add compares and swaps. Only one thread wins each round of that, so points that lie
close together take hundreds of times as long. Here a thread takes the value out, and puts the sum back. If another has
put one there meanwhile, it gets that, and carries on with it: so each round merges many values.
#}
#macro merging_add(operand)
fn {{ operand.name }}_swap(index: u32, value: f32) -> f32 {
    let at = params.{{ operand.name }}_base + index;
#set words = operand.segment_bytes // 4
#for segment in range(operand.segments - 1)
    if at < {{ (segment + 1) * words }}u {
        return bitcast<f32>(atomicExchange(&{{ operand.name }}_{{ segment }}[at - {{ segment * words }}u], bitcast<u32>(value)));
    }
#endfor
#set last = operand.segments - 1
    return bitcast<f32>(atomicExchange(&{{ operand.name }}_{{ last }}[at - {{ last * words }}u], bitcast<u32>(value)));
}

fn {{ operand.name }}_merge(index: u32, value: f32) {
    var carried = value;
    while !is_zero(carried) {
        carried = {{ operand.name }}_swap(index, carried + {{ operand.name }}_swap(index, 0.0));
    }
}
#endmacro
#for operand in (dst, replicas) if operand and MERGES
{{ merging_add(operand) }}
#endfor
#set add = "merge" if MERGES else "add"

fn add(group: u32, at: u32, value: f32) {
#if replicas
    if at < params.replicated {
        replicas_{{ add }}(group % REPLICAS * params.replicated + at, value);
        return;
    }
#endif
    dst_{{ add }}({{ PIECE.start }}u + at, value);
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
