// The largest logit in each part of a row, and its column. A workgroup owns a part, so one row fills the GPU.
#include "keys.wgsl"
#from "part.wgsl" import each_key

fn run(group: u32, thread: u32) {
    var best = NO_CANDIDATE;
#call each_key()
    best = better(best, Candidate(key, column));
#endcall
    best = best_in_workgroup(best, thread);
    if thread < 2u {
        peaks_store(2u * group + thread, best[thread]);
    }
}
