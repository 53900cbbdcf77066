// A stable counting sort of the routes by expert: slots[route] = offsets[e] + the number of earlier routes to expert e.
//
// A workgroup owns one expert, and a thread a run of routes, which it reads twice: to count its expert's and those of
// lower experts, and to place its expert's. No workgroup waits for another, so it is one launch. Dropped and bad
// routes sort last, as one more expert.
#include "prefix_sum.wgsl"

fn run(expert: u32, thread: u32) {
    let span = (params.route_count + THREADS - 1u) / THREADS;
    let first = thread * span;
    let end = min(first + span, params.route_count);
    var own_and_lower = vec2u();
    for (var route = first; route < end; route++) {
        // As a u32, a negative expert is past the last.
        let key = min(u32(experts_load(route)), EXPERTS);
        own_and_lower += vec2u(vec2(key == expert, key < expert));
    }
    let sums = prefix_sum(own_and_lower, thread);
    if thread == 0u {
        offsets_store(expert, i32(sums.total.y));
    }

    let is_kept = expert < EXPERTS;
    var row = sums.total.y + sums.before.x;
    let end_row = row + own_and_lower.x;
    for (var route = first; row < end_row; route++) {
        let chosen = experts_load(route);
        if min(u32(chosen), EXPERTS) == expert {
            // A bad expert's slot is out of range too, so that the combine makes its token NaN.
            slots_store(route, select(select(-2, -1, chosen == -1), i32(row), is_kept));
            tokens_store(row, select(-1, i32(route / TOP_K), is_kept));
            row++;
            if !is_kept && chosen != -1 {
                flag_fault();
            }
        }
    }
}
