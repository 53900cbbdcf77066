// Where a segment of equal keys crosses into a part of CHUNK * COVERS sorted positions, its sum inside that part.
//
// A row of `source` stands for COVERS positions: it is a row of src, found through `order`, or a smaller part's carry.
// A thread sums LANES adjacent columns. A carry that no segment needs stays unwritten.

fn run(group: u32, thread: u32) {
    let vector = group * THREADS + thread;
    let part = vector / VECTORS;
    let first = part * CHUNK;
    if part == 0u || part >= params.parts {
        return;
    }
    let key = keys_load(first * COVERS);
    if key < 0 || keys_load(first * COVERS - 1u) != key {
        return;
    }
    let column = vector % VECTORS * LANES;
    var sum = {{ "vec4f" if LANES == 4 else "Floats8" }}();
    for (var at = first; at < first + CHUNK && at * COVERS < params.count && keys_load(at * COVERS) == key; at++) {
        let row = {{ "u32(order_load(at))" if order else "at" }};
        sum += source_load{{ LANES }}(row * WIDTH + column, WIDTH - column);
    }
    carries_store{{ LANES }}(part * WIDTH + column, WIDTH - column, sum);
}
