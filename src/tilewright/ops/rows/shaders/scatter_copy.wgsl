// dst[idx[i]] = src[i], for the last writer of each row, or for all positions if the indices are unique.
//
// A thread moves the bits of LANES adjacent elements, 16 bytes where the width allows. A row has VECTORS of them.
#include "target_row.wgsl"

fn run(group: u32, thread: u32) {
    let vector = group * THREADS + thread;
    let position = vector / VECTORS;
    if position >= params.count {
        return;
    }
    let row = target_row(position);
    if row < 0 {{ "|| last_writers_load(u32(row)) != i32(position)" if last_writers }} {
        return;
    }
#if WIDTH
    let column = vector % VECTORS * LANES;
    let bits = src_load{{ LANES }}(position * WIDTH + column, WIDTH - column);
    dst_store{{ LANES }}(u32(row) * WIDTH + column, WIDTH - column, bits);
#endif
}
