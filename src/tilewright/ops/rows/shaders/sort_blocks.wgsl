// Starts the stable sort of positions by their row of dst: a workgroup sorts THREADS of them, by counting.
#include "target_row.wgsl"

var<workgroup> block_keys: array<i32, THREADS>;

fn run(group: u32, thread: u32) {
    let first = group * THREADS;
    let size = min(THREADS, params.count - first);
    var key = -1;
    if thread < size {
        key = target_row(first + thread);
    }
    block_keys[thread] = key;
    workgroupBarrier();
    if thread < size {
        var place = first;
        for (var other = 0u; other < size; other++) {
            let other_key = block_keys[other];
            place += u32(other_key < key || (other_key == key && other < thread));
        }
        keys_store(place, key);
        order_store(place, i32(first + thread));
    }
}
