// The features of one part with no parameters. A thread stores four.
#include "turns.slang"
#from "fixed_functions.slang" import fixed_function
{{ fixed_function("feature", PIECE) }}

static const uint OWN_WIDTH = {{ PIECE.part.width }};
static const uint CHUNKS = (OWN_WIDTH + 3) / 4;

void run(uint group, uint thread) {
    let point = (group * THREADS + thread) / CHUNKS;
    let first = (group * THREADS + thread) % CHUNKS * 4;
    if (point < params.count) {
        var values = float4(0.0);
        for (uint lane = 0; lane < 4; lane++) values[lane] = feature(point, min(first + lane, OWN_WIDTH - 1)).x;
        features_store4(point * WIDTH + {{ PIECE.column }} + first, OWN_WIDTH - first, values);
    }
}
