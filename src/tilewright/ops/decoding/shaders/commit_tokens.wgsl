// dst[row] = tokens[row], or -1 if its logit is NaN, and the token's count in the row's line grows. A thread takes a row.

fn run(group: u32, thread: u32) {
    let row = group * THREADS + thread;
    if row >= params.rows {
        return;
    }
    // A negative index is a large one here.
    let token = u32(tokens_load(row));
    let is_token = token < params.vocab;
    var is_bad = !is_token;
    let logit = logits_load(row * params.vocab + select(0u, token, is_token));
    dst_store(row, select(-1, i32(token), is_token && !is_nan(logit)));
#if slots
    let slot = slots_load(row);
    if u32(slot) >= params.lines {
        is_bad |= slot != -1;
    } else if is_token {
        let at = u32(slot) * params.vocab + token;
        state_store(at, state_load(at) + 2);
    }
#endif
    if is_bad {
        flag_fault();
    }
}
