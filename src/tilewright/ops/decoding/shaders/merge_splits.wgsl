// Log-softmax at a given token and at the likeliest few. A workgroup takes a row.
//
// It merges the row's splits as if each were sorted: it reads again the split with the best head, takes that token,
// and makes the next best its head. A bad token gives NaN and -1.
#include "softmax.wgsl"
#from "ops/sampling/shaders/split.wgsl" import each_key

// Only thread `split % THREADS` touches a split's head.
var<workgroup> heads: array<Token, SPLITS>;

struct Softmax {
    exists: bool,
    max_key: u32,
    log_total: f32,
}

fn logprob_bits(key: u32, softmax: Softmax) -> u32 {
    if softmax.exists && is_finite(key) {
        return bitcast<u32>((value_of(key) - value_of(softmax.max_key)) - softmax.log_total);
    }
    return select(NAN_BITS, NEGATIVE_INFINITY_BITS, softmax.exists);
}

// The best two of a split's tokens that `head` is, or outranks. `group` counts the splits of all rows.
fn best_two(group: u32, thread: u32, head: Token) -> array<Token, 2> {
    var own = array(NO_TOKEN, NO_TOKEN);
#call each_key()
    let token = Token(key, column);
    if all(better(token, head) == head) {
        let winner = better(own[0], token);
        own = array(winner, better(own[1], select(token, own[0], winner.y == column)));
    }
#endcall
    let best = best_in_workgroup(own[0], thread);
    return array(best, best_in_workgroup(select(own[0], own[1], own[0].y == best.y), thread));
}

fn run(row: u32, thread: u32) {
    var own_key = NAN_KEY;
    for (var split = thread; split < SPLITS; split += THREADS) {
        // A split's first column stands in for that of its maximum, since the two rank alike among other splits'.
        heads[split] = Token(splits_load(2u * (row * SPLITS + split)), split * SPLIT_SIZE);
        own_key = max(own_key, heads[split].x);
    }
    let max_key = largest(own_key, thread);
    // The mass, and the count of NaNs.
    var sums = vec2f();
    for (var split = thread; split < SPLITS; split += THREADS) {
        let bits = splits_load(2u * (row * SPLITS + split) + 1u);
        let mass = bitcast<f32>(select(bits, 0u, bits == NAN_BITS));
        sums += vec2f(mass * mass_of(heads[split].x, max_key), f32(bits == NAN_BITS));
    }
    sums = workgroup_sum(sums, thread);
    let softmax = Softmax(is_finite(max_key) && sums.y == 0.0, max_key, log(max(sums.x, 1.0)));

    let first = row * (1u + params.count);
    if thread == 0u {
        let token = tokens_load(row);
        if u32(token) < VOCAB {
            values_store(first, logprob_bits(key_of(logits_load(row * VOCAB + u32(token))), softmax));
            ids_store(first, token);
        } else {
            values_store(first, select(NAN_BITS, 0u, token == -1));
            ids_store(first, -1);
            if token != -1 {
                flag_fault();
            }
        }
    }
    for (var rank = 1u; rank <= params.count; rank++) {
        var head = NO_TOKEN;
        for (var split = thread; split < SPLITS; split += THREADS) {
            head = better(head, heads[split]);
        }
        head = best_in_workgroup(head, thread);
        let split = head.y / SPLIT_SIZE;
        let best = best_two(row * SPLITS + split, thread, head);
        if thread == split % THREADS {
            heads[split] = best[1];
            values_store(first + rank, logprob_bits(best[0].x, softmax));
            ids_store(first + rank, i32(best[0].y));
        }
    }
}
