// gathered[i] = table[idx[i]], or zeros where idx[i] is not a row of the table.
//
// A thread moves the bits of LANES adjacent elements, 16 bytes where the width allows. A row has CHUNKS such pieces.

fn run(group: u32, thread: u32) {
    let chunk = group * THREADS + thread;
    let row = chunk / CHUNKS;
    if row >= params.count {
        return;
    }
    let column = chunk % CHUNKS * LANES;
    let wanted = idx_load(row);
    let is_present = wanted >= 0 && u32(wanted) < params.table_rows;
#if WIDTH
    var bits = {{ "vec4u" if LANES == 4 else "array<vec4u, 2>" }}();
    if is_present {
        bits = table_load{{ LANES }}(u32(wanted) * WIDTH + column, WIDTH - column);
    }
    gathered_store{{ LANES }}(row * WIDTH + column, WIDTH - column, bits);
#endif
    if !is_present && wanted != -1 {
        flag_fault();
    }
}
