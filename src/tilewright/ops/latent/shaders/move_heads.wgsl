// Copies MOVED heads of each token from `x` to `out`, and rotates the last ROPE channels. A thread takes four channels.
#if ROPE
#include "rotary.wgsl"
#endif

const KEPT_QUADS = (KEPT + 3u) / 4u;
const QUADS = KEPT_QUADS + (ROPE + 3u) / 4u;

fn run(group: u32, thread: u32) {
    let row = (group * THREADS + thread) / QUADS;
    let quad = (group * THREADS + thread) % QUADS;
    let token = row / MOVED;
    if token >= params.tokens {
        return;
    }
    let source = (token * X_HEADS + params.x_first + row % MOVED) * (KEPT + ROPE);
    let at = (token * OUT_HEADS + params.out_first + row % MOVED) * (KEPT + ROPE);
    if quad < KEPT_QUADS {
        out_store4(at + 4u * quad, KEPT - 4u * quad, x_load4(source + 4u * quad, KEPT - 4u * quad));
        return;
    }
#if ROPE
    let channel = 4u * (quad - KEPT_QUADS);
    out_store4(at + KEPT + channel, ROPE - channel, rotated4(source + KEPT, channel, positions_load(token)));
#endif
}
