// The largest logit in each split of a row, and its column. A workgroup owns a split, so one row fills the GPU.
#include "keys.wgsl"
#from "split.wgsl" import each_key

fn run(group: u32, thread: u32) {
    var best = NO_TOKEN;
#call each_key()
    best = better(best, Token(key, column));
#endcall
    best = best_in_workgroup(best, thread);
    if thread < 2u {
        maxima_store(2u * group + thread, best[thread]);
    }
}
