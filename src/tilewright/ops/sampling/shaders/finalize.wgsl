// A row's token is the best over its splits. The counter advances here, where nothing else reads it.
#include "keys.wgsl"
#if settings
#include "settings.wgsl"
#endif

fn run(group: u32, thread: u32) {
    if group < params.rows {
        var best = NO_TOKEN;
        for (var split = thread; split < SPLITS; split += THREADS) {
            let at = 2u * (group * SPLITS + split);
            best = better(best, Token(draws_load(at), draws_load(at + 1u)));
        }
        best = best_in_workgroup(best, thread);
        if thread == 0u {
            tokens_store(group, i32(best.y));
        }
    }
#if state
    if group < params.states && thread == 0u{{ " && !settings_of(group).is_greedy" if settings }} {
        // A state's last two words are its counter, the low one first.
        let at = 4u * group;
        let low = state_load(at + 2u) + 1u;
        state_store(at + 2u, low);
        state_store(at + 3u, state_load(at + 3u) + u32(low == 0u));
    }
#endif
}
