// dst[idx[i]] = src[i], for the positions that won their row, or for all if there was no election.
//
// A thread moves the bits of LANES adjacent elements, 16 bytes where the width allows. A row has CHUNKS such pieces.
#include "target.wgsl"

fn run(group: u32, thread: u32) {
    let piece = group * THREADS + thread;
    let position = piece / CHUNKS;
    if position >= params.count {
        return;
    }
    let row = target_row(position);
    if row < 0 {{ "|| winners_load(u32(row)) != i32(position)" if winners }} {
        return;
    }
#if WIDTH
    let column = piece % CHUNKS * LANES;
    let bits = src_load{{ LANES }}(position * WIDTH + column, WIDTH - column);
    dst_store{{ LANES }}(u32(row) * WIDTH + column, WIDTH - column, bits);
#endif
}
