// last_writers[row] = the last position whose index names that row. Words of rows that are not named stay untouched.
//
// The first launch leaves any one of a row's positions in its word. In the second, later ones raise it.
#include "target_row.wgsl"

fn run(group: u32, thread: u32) {
    let position = group * THREADS + thread;
    if position >= params.count {
        return;
    }
    let row = target_row(position);
    if row < 0 {
        return;
    }
    if IS_FIRST {
        last_writers_store(u32(row), i32(position));
    } else if last_writers_load(u32(row)) < i32(position) {
        last_writers_raise(u32(row), position);
    }
}
