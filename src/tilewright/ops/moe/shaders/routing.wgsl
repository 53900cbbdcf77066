// experts = the TOP_K of score(logits) + bias;  weights = their scores, divided by their sum if RENORMALIZE
//
// A workgroup routes a token. An expert's rank is the number of experts that beat it, so all ranks are found at once,
// and are distinct. They are counted on integer keys, in which NaN and the infinities are ordered like other values.
// Few experts need a rank. The experts are dealt into PILES, and one that TOP_K piles' best keys beat is out already.
#set SOFTMAX = SCORE == "softmax"
#set RANKS_SCORES = choice_bias or GROUPS > 1

const PILES = min(EXPERTS, 32u);
const WORDS = (EXPERTS + 31u) / 32u;
const EXCLUDED = -0x7fffffff;

var<workgroup> keys: array<i32, EXPERTS>;
var<workgroup> largest_key: atomic<i32>;
var<workgroup> pile_bests: array<i32, PILES>;
var<workgroup> pile_sums: array<f32, PILES>;
var<workgroup> contenders: array<atomic<u32>, WORDS>;
var<workgroup> chosen_experts: array<u32, TOP_K>;
var<workgroup> chosen: array<f32, TOP_K>;
var<workgroup> chosen_scales: array<f32, TOP_K>;

// NaN ranks with -inf.
fn sort_key(value: f32) -> i32 {
    let bits = bitcast<i32>(value);
    let magnitude = bits & 0x7fffffff;
    return select(select(magnitude, -magnitude, bits < 0), -0x7f800000, is_nan(value));
}

fn value_of(key: i32) -> f32 {
    return bitcast<f32>(select(u32(key), u32(-key) | 0x80000000u, key < 0));
}

// A score is exp(exponent) * factor, up to a divisor. In this form, the weights survive where every sigmoid is 0.
fn exponent(logit: f32) -> f32 {
    return select({{ "logit" if SOFTMAX else "min(logit, 0.0)" }}, LOWEST, bitcast<u32>(logit) == NEGATIVE_INFINITY_BITS);
}

fn unnormalized(logit: f32, row_max: f32) -> f32 {
    return select(exp(exponent(logit) - row_max){{ " * sigmoid(abs(logit))" if not SOFTMAX }}, logit, is_nan(logit));
}

fn choice_score(row: u32, expert: u32, row_max: f32, row_sum: f32) -> f32 {
    let logit = logits_load(row + expert);
    return {{ "unnormalized(logit, row_max) / row_sum" if SOFTMAX else "sigmoid(logit)" }}{{ " + choice_bias_load(expert)" if choice_bias }};
}

#if GROUPS > 1
const GROUP_SIZE = EXPERTS / GROUPS;
var<workgroup> group_keys: array<i32, GROUPS>;

// From the keys of the scores, which have the bias.
fn rank_groups(thread: u32) {
    for (var group = thread; group < GROUPS; group += THREADS) {
        var best = EXCLUDED;
        var second = EXCLUDED;
        for (var member = 0u; member < GROUP_SIZE; member++) {
            let key = keys[group * GROUP_SIZE + member];
            second = max(second, min(best, key));
            best = max(best, key);
        }
        group_keys[group] = select(sort_key(value_of(best) + value_of(second)), second, second == -0x7f800000);
    }
}

fn is_in_top_group(expert: u32) -> bool {
    let group = expert / GROUP_SIZE;
    var rank = 0u;
    for (var other = 0u; other < GROUPS; other++) {
        rank += u32(group_keys[other] + i32(other < group) > group_keys[group]);
    }
    return rank < TOP_GROUPS;
}
#endif

// The largest exponent and the sum of the scores, over every expert. The order of the sum is the same for any THREADS.
fn softmax_terms(row: u32, thread: u32) -> vec2f {
    var row_max = LOWEST;
    atomicStore(&largest_key, sort_key(LOWEST));
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        row_max = max(row_max, exponent(logits_load(row + expert)));
    }
    workgroupBarrier();
    if thread < EXPERTS {
        atomicMax(&largest_key, sort_key(row_max));
    }
    workgroupBarrier();
    row_max = value_of(atomicLoad(&largest_key));
    for (var pile = thread; pile < PILES; pile += THREADS) {
        var sum = 0.0;
        for (var turn = 0u; turn < WORDS; turn++) {
            let expert = pile + turn * PILES;
            sum += select(0.0, unnormalized(logits_load(row + min(expert, EXPERTS - 1u)), row_max), expert < EXPERTS);
        }
        pile_sums[pile] = sum;
    }
    workgroupBarrier();
    var row_sum = 0.0;
    for (var pile = 0u; pile < PILES; pile++) {
        row_sum += pile_sums[pile];
    }
    return vec2f(row_max, row_sum);
}

// Leaves the token's experts in `chosen_experts`. If it `stores`, they go to `experts` too, and their weights to `weights`.
fn route(token: u32, thread: u32, stores: bool) {
    let row = token * EXPERTS;
    var row_max = LOWEST;
    var row_sum = 0.0;
#if SOFTMAX and (RANKS_SCORES or not RENORMALIZE)
    // Only these cases need the whole softmax. Without a bias, the logits rank as the scores do.
    if {{ "true" if RANKS_SCORES else "stores" }} {
        let terms = softmax_terms(row, thread);
        row_max = terms.x;
        row_sum = terms.y;
    }
#endif
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        keys[expert] = sort_key({{ "choice_score(row, expert, row_max, row_sum)" if RANKS_SCORES else "logits_load(row + expert)" }});
    }
    for (var word = thread; word < WORDS; word += THREADS) {
        atomicStore(&contenders[word], 0u);
    }
    workgroupBarrier();
#if GROUPS > 1
    rank_groups(thread);
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        keys[expert] = select(EXCLUDED, {{ "keys[expert]" if choice_bias else "sort_key(logits_load(row + expert))" }}, is_in_top_group(expert));
    }
    workgroupBarrier();
#endif

    for (var pile = thread; pile < PILES; pile += THREADS) {
        var best = keys[pile];
        for (var turn = 1u; turn < WORDS; turn++) {
            best = max(best, keys[min(pile + turn * PILES, EXPERTS - 1u - (EXPERTS - 1u - pile) % PILES)]);
        }
        pile_bests[pile] = best;
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let key = keys[expert];
        var better = 0u;
#for pile in range([EXPERTS, 32] | min)
        better += u32(pile_bests[{{ pile }}] > key);
#endfor
        if better < TOP_K {
            atomicOr(&contenders[expert / 32u], 1u << (expert % 32u));
        }
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        if extractBits(atomicLoad(&contenders[expert / 32u]), expert % 32u, 1u) == 0u {
            continue;
        }
        // Whatever beats a contender is one too.
        let key = keys[expert];
        let logit = logits_load(row + expert);
        let scale = {{ "scales_load(expert)" if scales else "1.0" }};
        var rank = 0u;
        for (var word = 0u; word < WORDS; word++) {
            for (var others = atomicLoad(&contenders[word]); others != 0u; others &= others - 1u) {
                let other = 32u * word + countTrailingZeros(others);
                // Adding 1 lets the lower index win a tie.
                rank += u32(keys[other] + i32(other < expert) > key);
            }
        }
        if rank < TOP_K {
            chosen_experts[rank] = expert;
            chosen[rank] = logit;
            chosen_scales[rank] = scale;
        }
    }
    workgroupBarrier();
    if !stores {
        return;
    }

#if EPS
    row_max = 0.0;
    row_sum = {{ EPS }};
    for (var k = 0u; k < TOP_K; k++) {
        row_sum += unnormalized(chosen[k], row_max);
    }
#elif RENORMALIZE
    // The sum over every expert cancels, and leaves one over the chosen.
    row_max = LOWEST;
    row_sum = 0.0;
    for (var k = 0u; k < TOP_K; k++) {
        row_max = max(row_max, exponent(chosen[k]));
    }
    for (var k = 0u; k < TOP_K; k++) {
        row_sum += unnormalized(chosen[k], row_max);
    }
#endif
    for (var k = thread; k < TOP_K; k += THREADS) {
        experts_store(token * TOP_K + k, i32(chosen_experts[k]));
        weights_store(token * TOP_K + k, chosen_scales[k] * ({{ "unnormalized(chosen[k], row_max) / row_sum" if SOFTMAX or RENORMALIZE else "sigmoid(chosen[k])" }}));
    }
}
