// The features of one part with no parameters. A thread stores four.
#include "math.wgsl"
#from "fixed_functions.wgsl" import fixed_function
{{ fixed_function("feature", PIECE) }}

const OWN_WIDTH = {{ PIECE.part.width }}u;
const CHUNKS = (OWN_WIDTH + 3u) / 4u;

fn run(group: u32, thread: u32) {
    let point = (group * THREADS + thread) / CHUNKS;
    let first = (group * THREADS + thread) % CHUNKS * 4u;
    if point < params.count {
        var values = vec4f();
        for (var lane = 0u; lane < 4u; lane++) {
            values[lane] = feature(point, min(first + lane, OWN_WIDTH - 1u)).x;
        }
        features_store4(point * WIDTH + {{ PIECE.column }}u + first, OWN_WIDTH - first, values);
    }
}
