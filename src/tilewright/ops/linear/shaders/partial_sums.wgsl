// SUMS sums of four values, each over a TEAM of threads, or else over all. Each thread sets its terms, all call `add_up`,
// and any reads a `total`. Adding up in workgroup memory takes far fewer instructions than shuffles would.
// With TURNS, there are SUMS more in each, which reuse the memory.
#set TERMS = TEAM | default(THREADS)
#set REDUCERS = 8 if TERMS % 8 == 0 and THREADS >= 8 * SUMS and (TERMS > 32 or TERMS == THREADS) else 4 if THREADS >= 4 * SUMS else 2

// So many threads add up each sum.
const REDUCERS = {{ REDUCERS }}u;
// Padded against bank conflicts.
const SUM_STRIDE = {{ TERMS + REDUCERS % 8 }}u;
// Until its first term is set, it is scratch for group_loop.wgsl.
var<workgroup> partials: array<vec4f, max({{ SUMS }}u * SUM_STRIDE, {{ "PASSES * THREADS" if PASSES is defined else "0u" }})>;
var<workgroup> reduced: array<array<vec4f, REDUCERS>, {{ SUMS * TURNS | default(1) }}>;

fn set_partial(slot: u32, term: u32, sum: vec4f) {
    partials[slot * SUM_STRIDE + term] = sum;
}

fn add_up(turn: u32, thread: u32) {
    workgroupBarrier();
    for (var task = thread; task < {{ SUMS }}u * REDUCERS; task += THREADS) {
        let first = task / REDUCERS * SUM_STRIDE + task % REDUCERS;
        var sum = partials[first];
        for (var other = REDUCERS; other < {{ TERMS }}u; other += REDUCERS) {
            sum += partials[first + other];
        }
        reduced[turn * {{ SUMS }}u + task / REDUCERS][task % REDUCERS] = sum;
    }
    workgroupBarrier();
}

fn total(slot: u32) -> vec4f {
    var sum = reduced[slot][0];
    for (var reducer = 1u; reducer < REDUCERS; reducer++) {
        sum += reduced[slot][reducer];
    }
    return sum;
}
