// Two prefix sums at once over a workgroup's threads. Each thread adds up all the terms itself, so one barrier is enough.
var<workgroup> prefix_terms: array<vec2u, THREADS>;

struct Prefix {
    before: vec2u,  // the sum over lower threads
    total: vec2u,
}

// Every thread must call this, and only once.
fn prefix_sum(term: vec2u, thread: u32) -> Prefix {
    prefix_terms[thread] = term;
    workgroupBarrier();
    var sums = Prefix();
    for (var other = 0u; other < THREADS; other++) {
        sums.before += select(vec2u(), prefix_terms[other], other < thread);
        sums.total += prefix_terms[other];
    }
    return sums;
}
