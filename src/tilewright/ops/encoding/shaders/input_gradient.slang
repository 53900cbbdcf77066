// dx[point, column] = Σ grad[point, feature] * d feature / d x[point, column]
//
// A thread owns one column of one point, and sums in a fixed order over every part that reads it. The threads of a
// point are adjacent, so they share each request for a grid's entries.
#include "turns.slang"
#include "cells.slang"
#from "fixed_functions.slang" import fixed_function
#from "grid_functions.slang" import grid_functions with context

#for piece in PIECES
#set name = "part%d" % loop.index0
#set part = piece.part
{{ grid_functions(name, piece, true) if piece.kind == "grid" else fixed_function(name, piece) }}

float {{ name }}_vjp(uint point, uint axis) {
    let row = point * WIDTH + {{ piece.column }};
    var total = 0.0;
#if piece.kind == "grid"
    for (uint index = 0; index < {{ part.levels }}; index++) {
        let cell = {{ name }}_cell(point, {{ name }}_level(index));
        var sum = cell.nan_or_zero;
        for (uint first = 0; first < {{ part.features }}; first += 4) {
            var grads = float4(0.0);
#for lane in range([part.features, 4] | min)
            grads[{{ lane }}] = grad_load(row + index * {{ part.features }} + first + {{ lane }});
#endfor
            for (uint corner = 0; corner < {{ 1 if part.interpolation == "nearest" else 2 ** part.dims }}; corner++) {
                sum += cell.slope(corner, axis) * dot(grads, {{ name }}_values(cell.entry(corner), first));
            }
        }
        total += sum;
    }
#elif piece.kind == "harmonics"
    for (uint index = 0; index < {{ part.width }}; index++) {
        total += grad_load(row + index) * {{ name }}(point, index)[axis + 1];
    }
#else
#set each = part.width // part.dims
    for (uint index = axis * {{ each }}; index < (axis + 1) * {{ each }}; index++) {
        total += grad_load(row + index) * {{ name }}(point, index).y;
    }
#endif
    return total;
}
#endfor

void run(uint group, uint thread) {
    let at = group * THREADS + thread;
    if (at / IN_DIMS < params.count) {
        var total = 0.0;
#for piece in PIECES
        // A column before the part's first wraps, to an axis past its last.
        let axis{{ loop.index0 }} = at % IN_DIMS - {{ piece.part.first }}u;
        if (axis{{ loop.index0 }} < {{ piece.part.dims }}) {
            total += part{{ loop.index0 }}_vjp(at / IN_DIMS, axis{{ loop.index0 }});
        }
#endfor
        dx_store(at, total);
    }
}
