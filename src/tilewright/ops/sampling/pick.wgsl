// A row's token is the best of its parts' candidates. The counter advances here, where nothing else reads it.
#include "keys.wgsl"

fn run(group: u32, thread: u32) {
    if group < params.rows {
        var best = NO_CANDIDATE;
        for (var part = thread; part < PARTS; part += THREADS) {
            let at = 2u * (group * PARTS + part);
            best = better(best, vec2u(winners_load(at), winners_load(at + 1u)));
        }
        best = best_in_workgroup(best, thread);
        if thread == 0u {
            tokens_store(group, i32(best.y));
        }
    }
#if state
    if group == 0u && thread == 0u {
        let low = state_load(2u) + 1u;
        state_store(2u, low);
        state_store(3u, state_load(3u) + u32(low == 0u));
    }
#endif
}
