// total += the sum of the `count` rows of `partials`, for each of PIECES. A workgroup takes COLUMNS of a piece's values.
const SLICES = THREADS / COLUMNS;

var<workgroup> slices: array<f32, THREADS>;

fn run(group: u32, thread: u32) {
    var index = 0u;
    var place = 0u;
#for piece in PIECES
    if group >= {{ FIRST_GROUPS[loop.index0] }}u {
        index = (group - {{ FIRST_GROUPS[loop.index0] }}u) * COLUMNS + thread % COLUMNS;
        let within = min(index, {{ piece.size - 1 }}u);
        place = {{ piece.start }}u + within / {{ piece.width }}u * {{ piece.stride }}u + within % {{ piece.width }}u;
    }
#endfor
    var sum = 0.0;
    // Eight loads are in flight at once.
    for (var row = thread / COLUMNS; row < params.count; row += 8u * SLICES) {
#for turn in range(8)
        sum += select(0.0, partials_load(min(row + {{ turn }}u * SLICES, params.count - 1u) * params.size + place), row + {{ turn }}u * SLICES < params.count);
#endfor
    }
    slices[thread] = sum;
    workgroupBarrier();
    if thread >= COLUMNS {
        return;
    }
    for (var slice = 1u; slice < SLICES; slice++) {
        sum += slices[slice * COLUMNS + thread];
    }
#for piece in PIECES
    if group >= {{ FIRST_GROUPS[loop.index0] }}u && group < {{ FIRST_GROUPS[loop.index] }}u && index < {{ piece.size }}u {
        total{{ loop.index0 }}_store(index, total{{ loop.index0 }}_load(index) + sum{{ " / loss_scale_load(0u)" if loss_scale }});
    }
#endfor
}
