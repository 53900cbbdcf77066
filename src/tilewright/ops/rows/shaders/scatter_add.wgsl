// dst[key] += the sum of the segment of sorted positions with that key, in float32 and rounded once.
//
// A thread takes LANES adjacent columns of one position, and works only if that is a segment's head. It adds the
// segment's rows in its own chunk, the carries of the later chunks in its group, and the carries of later groups.

fn continues(key: i32, position: u32) -> bool {
    return position < params.count && keys_load(position) == key;
}

fn run(group: u32, thread: u32) {
    let vector = group * THREADS + thread;
    let head = vector / VECTORS;
    if head >= params.count {
        return;
    }
    let key = keys_load(head);
    if key < 0 || (head > 0u && keys_load(head - 1u) == key) {
        return;
    }
    let column = vector % VECTORS * LANES;
    let remaining = WIDTH - column;
    let old = dst_load{{ LANES }}(u32(key) * WIDTH + column, remaining);
    var sum = src_load{{ LANES }}(u32(order_load(head)) * WIDTH + column, remaining);
    if continues(key, head + 1u) {
        for (var at = head + 1u; at % CHUNK != 0u && continues(key, at); at++) {
            sum += src_load{{ LANES }}(u32(order_load(at)) * WIDTH + column, remaining);
        }
        for (var at = head / CHUNK + 1u; at % CHUNK != 0u && continues(key, at * CHUNK); at++) {
            sum += chunk_carries_load{{ LANES }}(at * WIDTH + column, remaining);
        }
        for (var at = head / (CHUNK * CHUNK) + 1u; continues(key, at * CHUNK * CHUNK); at++) {
            sum += group_carries_load{{ LANES }}(at * WIDTH + column, remaining);
        }
    }
    dst_store{{ LANES }}(u32(key) * WIDTH + column, remaining, old + sum);
}
