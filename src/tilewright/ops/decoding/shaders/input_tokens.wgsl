// tokens[i] = given[i], or previous[-2 - given[i]] where that is below -1. A bad index gives -1.

fn run(group: u32, thread: u32) {
    let at = group * THREADS + thread;
    if at >= params.count {
        return;
    }
    var token = given_load(at);
    if token < -1 {
        let row = u32(-2 - token);
        if row < params.previous_count {
            token = previous_load(row);
        } else {
            token = -1;
            flag_fault();
        }
    }
    tokens_store(at, token);
}
