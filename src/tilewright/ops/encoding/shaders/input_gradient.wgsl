// dx[point, column] = Σ grad[point, feature] * d feature / d x[point, column]
//
// A thread owns one column of one point, and sums in a fixed order over every part that reads it. The threads of a
// point are adjacent, so they share each request for a grid's entries.
#include "math.wgsl"
#include "cells.wgsl"
#from "fixed_functions.wgsl" import fixed_function
#from "grid_functions.wgsl" import grid_functions with context

#for piece in PIECES
#set name = "part%d" % loop.index0
#set part = piece.part
{{ grid_functions(name, piece, true) if piece.kind == "grid" else fixed_function(name, piece) }}

fn {{ name }}_vjp(point: u32, axis: u32) -> f32 {
    let row = point * WIDTH + {{ piece.column }}u;
    var total = 0.0;
#if piece.kind == "grid"
    for (var index = 0u; index < {{ part.levels }}u; index++) {
        let cell = {{ name }}_cell(point, {{ name }}_level(index));
        var sum = cell.nan_or_zero;
        for (var first = 0u; first < {{ part.features }}u; first += 4u) {
            var grads = vec4f();
#for lane in range([part.features, 4] | min)
            grads[{{ lane }}] = grad_load(row + index * {{ part.features }}u + first + {{ lane }}u);
#endfor
            for (var corner = 0u; corner < {{ 1 if part.interpolation == "nearest" else 2 ** part.dims }}u; corner++) {
                sum += slope_of(cell, corner, axis) * dot(grads, {{ name }}_values(entry_of(cell, corner), first));
            }
        }
        total += sum;
    }
#elif piece.kind == "harmonics"
    for (var index = 0u; index < {{ part.width }}u; index++) {
        total += grad_load(row + index) * {{ name }}(point, index)[axis + 1u];
    }
#else
#set each = part.width // part.dims
    for (var index = axis * {{ each }}u; index < (axis + 1u) * {{ each }}u; index++) {
        total += grad_load(row + index) * {{ name }}(point, index).y;
    }
#endif
    return total;
}
#endfor

fn run(group: u32, thread: u32) {
    let at = group * THREADS + thread;
    if at / IN_DIMS < params.count {
        var total = 0.0;
#for piece in PIECES
        // A column before the part's first wraps, to an axis past its last.
        let axis{{ loop.index0 }} = at % IN_DIMS - {{ piece.part.first }}u;
        if axis{{ loop.index0 }} < {{ piece.part.dims }}u {
            total += part{{ loop.index0 }}_vjp(at / IN_DIMS, axis{{ loop.index0 }});
        }
#endfor
        dx_store(at, total);
    }
}
